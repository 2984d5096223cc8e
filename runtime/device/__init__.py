"""What runs on the devices, and its sizes. It knows no text and no request id."""
