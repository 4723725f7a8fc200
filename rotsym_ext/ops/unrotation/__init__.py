"""`unrotate`, in the same layers as the other ops: options and checks, reference, registered ops, public function."""
