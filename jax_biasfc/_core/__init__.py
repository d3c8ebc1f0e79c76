"""What all ops share: the primitive and its rules, the policy, and the way to the kernels."""
