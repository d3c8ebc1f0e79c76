"""What quantizing loses, and what calibration costs."""
