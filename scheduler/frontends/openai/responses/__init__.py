"""The Responses API, with no stored state. Each request is served as a chat."""
