"""What runs in the measured process: a driver takes the steps, and the recorder times them."""
