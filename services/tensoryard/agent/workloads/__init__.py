"""Who is here: the node's workloads, how they attach, and how they are chosen."""
