"""The building blocks of a model. Each declares its parameters and how they are sharded."""
