"""The ways to run an update. All of them take their arithmetic from `unifiedopt.program.stages`."""
