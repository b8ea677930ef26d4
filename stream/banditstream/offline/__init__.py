"""Work on logs, away from Kafka: read them, estimate what a policy would have earned, compare policies."""
