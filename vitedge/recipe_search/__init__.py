"""The one search: what may vary, what it costs, what it loses, and the strategies over those.

It is not named `search`, as that would hide the public function.
"""
