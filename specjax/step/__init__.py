"""The pure steps of decoding, and the device state that they pass along."""
