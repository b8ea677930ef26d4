"""The adapter to confluent_kafka."""
