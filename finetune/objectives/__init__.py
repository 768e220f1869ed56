"""What a run minimises. Each is a subclass of Objective, in model/objective.py."""
