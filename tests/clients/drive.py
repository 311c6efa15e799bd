"""Runs in a client's own environment: drives `python rsi.py serve` with the official SDK and prints what it saw."""

import asyncio
import json
import os
import sys

import mcp
from mcp.client.stdio import stdio_client

QUESTIONS = []


async def answer(context, params):
    """A person who says no to the first dialog, and yes to the second."""
    QUESTIONS.append(params.message)
    return mcp.types.ElicitResult(action="accept", content={"approve": len(QUESTIONS) > 1})


async def story(client):
    async def call(tool, **arguments):
        return (await client.call_tool(tool, arguments)).content[0].text

    async def is_recalled():
        return "Use pnpm" in await call("rsi_recall", task="pnpm")

    rule = {"title": "No npm", "content": "Use pnpm", "content_type": "prohibition", "guard": {"deny_command": ["npm"]}}
    added = json.loads(await call("rsi_knowledge_add", **rule))
    recalled = {"once saved": await is_recalled()}
    for moment in ("after a no", "after a yes"):
        await call("rsi_knowledge_review", action="approve", ids=[added["id"]])
        recalled[moment] = await is_recalled()
    return {
        "tools": len((await client.list_tools()).tools),
        "dialogs that show the rule": sum("Use pnpm" in question for question in QUESTIONS),
        "recalled": recalled,
        "is_error": (await client.call_tool("rsi_recall", {})).model_dump(by_alias=True)["isError"],
    }


async def main(era):
    server = mcp.StdioServerParameters(command=sys.executable, args=["rsi.py", "serve"], env=dict(os.environ))
    if era == "modern":
        async with mcp.Client(server, elicitation_callback=answer) as client:
            return {"version": client.protocol_version, **await story(client)}
    async with stdio_client(server) as streams, mcp.ClientSession(*streams, elicitation_callback=answer) as session:
        version = (await session.initialize()).model_dump(by_alias=True)["protocolVersion"]
        return {"version": version, **await story(session)}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1]))))
