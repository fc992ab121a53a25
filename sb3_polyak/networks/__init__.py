"""Policy and critic networks: their construction, initialization and validation."""
