"""Memory whose addresses stay while its pages go: it can outlive a worker, or be lent to a trainer."""
