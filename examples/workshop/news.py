"""An agent that posts news. As it stands, it lets a model publish a post of any length."""

from typing import Annotated, Literal

from dict_machine import START, Machine, State, run


def is_short(news: State) -> bool:
    """A post has at most 10 words."""
    return bool(news["words"] <= 10)


GRAPH = {
    START: ["write"],
    "write": ["write", "publish"],
    "publish": [],  # Nothing may follow, so the session ends here.
}


def write(news: State, text: Annotated[str, "the whole post"]) -> State:
    """Write the post, or write it again."""
    return {"stage": "written", "text": text, "words": len(text.split())}


def publish(news: State, channel: Literal["staff", "public"]) -> State:
    """Publish the post as it was last written."""
    return {"stage": "published", "channel": channel}


MACHINE = Machine("news-gate", GRAPH, [write, publish], final={"publish"})

if __name__ == "__main__":
    run(MACHINE)
