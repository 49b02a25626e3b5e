"""Trying a task before it trains, and a saved file before it is handed out."""
