"""`init`: chooses a config that suits a model, its data and the machine."""
