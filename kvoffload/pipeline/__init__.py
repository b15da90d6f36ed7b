"""Models that are split over ranks: the messages, the stages and their schedule."""
