"""Small tools that any other folder may use. They know nothing of groups or of the simulator."""
