def fix_costs(monkeypatch, costs):
    """Gives budgets in this process a cost model that no clock moves, so that their steps can be counted."""
    monkeypatch.setattr("pdspec.engine.build.seed_costs", lambda config, loaded, text: costs)
    monkeypatch.setattr(costs, "observe", lambda load, seconds: None)
