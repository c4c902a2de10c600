"""Our model inside MetaSchedule: its candidates' features, its work folders, and its cost model."""
