"""The stage that checks a V4 step's past. It has no public function."""
