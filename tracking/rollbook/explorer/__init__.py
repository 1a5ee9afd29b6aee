"""The explorer: web pages on which every number opens into its episodes, live from the store."""
