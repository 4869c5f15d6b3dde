from pdspec.spec.host_budget import HostBudget

IDLE_SECONDS = 0.001


def fix_costs(monkeypatch, costs):
    """Gives budgets in this process costs that no clock moves, so that their steps can be counted.

    That includes the host's: an n-gram lookup is free, and giving up a step's overlap always costs the same.
    """
    monkeypatch.setattr("pdspec.engine.build.seed_costs", lambda config, loaded, text: costs)
    monkeypatch.setattr(costs, "observe", lambda load, seconds: None)
    waited = HostBudget.waited
    monkeypatch.setattr(HostBudget, "proposed", lambda self, seconds: None)
    monkeypatch.setattr(HostBudget, "waited", lambda self, seconds: waited(self, IDLE_SECONDS))
