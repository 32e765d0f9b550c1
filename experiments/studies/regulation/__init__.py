"""The studies of the self-regulated agent."""
