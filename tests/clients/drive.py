"""Runs in a client's own environment: drives `python rsi.py serve` with the official SDK and prints what it saw."""

import asyncio
import json
import os
import sys

import mcp
from mcp.client.stdio import stdio_client


async def agree(context, params):
    return mcp.types.ElicitResult(action="accept", content={"approve": True})


async def story(client):
    async def call(tool, **arguments):
        return json.loads((await client.call_tool(tool, arguments)).content[0].text)

    added = await call(
        "rsi_knowledge_add", title="No npm", content="Use pnpm", content_type="prohibition", deny_command=["npm"]
    )
    return {
        "tools": len((await client.list_tools()).tools),
        "prompts": len((await client.list_prompts()).prompts),
        "approved_by": (await call("rsi_knowledge_review", action="approve", id=added["id"])).get("by"),
        "recalled": [row["title"] for row in (await call("rsi_recall", task="pnpm"))["data"]["prohibitions"]],
        "is_error": (await client.call_tool("rsi_recall", {})).model_dump(by_alias=True)["isError"],
    }


async def main(era):
    server = mcp.StdioServerParameters(command=sys.executable, args=["rsi.py", "serve"], env=dict(os.environ))
    if era == "modern":
        async with mcp.Client(server, elicitation_callback=agree) as client:
            return {"version": client.protocol_version, **await story(client)}
    async with stdio_client(server) as streams, mcp.ClientSession(*streams, elicitation_callback=agree) as session:
        version = (await session.initialize()).model_dump(by_alias=True)["protocolVersion"]
        return {"version": version, **await story(session)}


if __name__ == "__main__":
    print(json.dumps(asyncio.run(main(sys.argv[1]))))
