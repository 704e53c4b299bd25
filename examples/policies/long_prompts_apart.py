"""For the router: keep long prompts away from the replicas that serve short ones."""

import moorage


class LongPromptsApart(moorage.RequestPlugin):
    def __init__(self, long_tokens=8000):
        self.long_tokens = long_tokens

    def score(self, request, endpoints):
        wanted = request.prompt_tokens >= self.long_tokens
        return [1.0 if bool(each.state.get(self.name)) == wanted else 0.0 for each in endpoints]

    def post_schedule(self, request, endpoint):
        self.count(request, endpoint, 1)

    def post_response(self, request, endpoint, response):
        self.count(request, endpoint, -1)

    def count(self, request, endpoint, change):
        if request.prompt_tokens >= self.long_tokens:
            endpoint.state[self.name] = max(endpoint.state.get(self.name, 0) + change, 0)
