"""afnlab's sweeper and launchers, in the package where Hydra looks for plugins."""
