"""Host driver, simulators and command line."""
