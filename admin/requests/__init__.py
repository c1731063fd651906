"""What this appliance's fronts are serving now, and have served of late."""
