from ...run.plan import describe_sharding

describe = describe_sharding
