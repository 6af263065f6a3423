"""The WebSocket connection and the timers that run sessions in real time."""
