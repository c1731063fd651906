"""The requests that this appliance's frontends are serving now, or served recently."""
