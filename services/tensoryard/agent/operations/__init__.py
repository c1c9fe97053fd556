"""What is done to workloads: pauses, resumes, swaps and reclaims, all or nothing."""
