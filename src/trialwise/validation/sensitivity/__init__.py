"""Repeats an analysis under other assumptions, and says what changed."""
