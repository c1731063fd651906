"""The model runner, which turns the scheduler's plans into work on the device."""
