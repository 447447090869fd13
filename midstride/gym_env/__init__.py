"""Any world as a real-time Gymnasium environment."""
