"""What `handrail check` knows of Triton: repositories, configs, and code held against its config."""
