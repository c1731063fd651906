"""The state of this appliance, and of the others that share its database."""
