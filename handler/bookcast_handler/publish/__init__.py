"""From any source's books and trades to batches on the trunk."""
