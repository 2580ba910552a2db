"""The Tags on which `move` stages a rescale in place. Their y are the bits of other values, and no measurements."""

STAGING_SOURCE_PREFIX = "rescale of "
STAGING_Y_TYPE = "d64"
