"""Cache tiers: host memory and a folder, which keep the prefix cache's pages after the pool has let them go."""
