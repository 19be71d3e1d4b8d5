"""Works out once a step what is the same in every layer."""
