"""The JavaScript client in Node."""

import json
import random
from pathlib import Path

from bookcast_core.protocol.patterns import select
from bookcast_core.protocol.subscription import canonical
from bookcast_ops.runtime.processes import NodeProcess
from support.paths import ROOT
from transcripts.play import node

CLIENT = (ROOT / "relay/bookcast_relay/gateway/static/client").as_uri()


def run_module(source, *flags):
    return json.loads(node(*flags, "--input-type=module", stdin=source))


def test_its_own_tests_pass():
    assert "# fail 0" in node("--test-reporter=tap", Path(__file__).with_name("client.test.js"))


def test_patterns_select_what_they_do_in_the_relay():
    rng = random.Random(3)
    parts = [*"aAbc-*?![]^\\.ßΣς😀", "SS", "[a-c]", "[!b]", "[c-a]", "[]a]", "[a-]"]
    cases = [["".join(rng.choices(parts, k=rng.randint(1, 4))) for _ in range(2)] for _ in range(4000)]
    cases += [[f"{rng.choice(parts)}*", name] for _, name in cases[:1000]] + [["*a" * 90 + "b", "a" * 200]]
    found = run_module(f"""
        import {{ canonical, matcher }} from "{CLIENT}/names.js";
        const selects = ([pattern, name]) => matcher(canonical(pattern))(canonical(name));
        console.log(JSON.stringify({json.dumps(cases)}.map(selects)));
    """)
    for (pattern, name), selected in zip(cases, found, strict=True):
        assert selected == bool(select(canonical(pattern), [canonical(name)])), (pattern, name)
    assert sum(found) > 100


def test_the_index_finds_each_pattern_that_selects_a_name():
    rng = random.Random(4)
    parts = ["x:", "abcdefg", *"ab*?[]😀", "[a-c]", "[!b]", "[\uffff-😀]"]
    texts = sorted({"".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(400)})
    found = run_module(f"""
        import {{ Patterns }} from "{CLIENT}/subscriptions.js";
        const [texts, patterns] = [{json.dumps(texts)}, new Patterns()];
        texts.forEach((text, number) => patterns.add([text], {{ bars: [number] }}, 0));
        console.log(JSON.stringify(texts.map((name) => patterns.askedFor(name).bars)));
    """)
    for name, numbers in zip(texts, found, strict=True):
        assert sorted(numbers) == [number for number, text in enumerate(texts) if select(text, [name])], name


def test_a_slow_loop_is_conflated_and_its_tape_joins_its_history(handler):
    with NodeProcess("gateway", "--upstream", handler.address) as gateway:
        source = f"""
            import {{ Client }} from "{CLIENT}/index.js";
            const client = new Client("{gateway.address}");
            while (!(await client.instruments("*", {{ timeout: 60 }})).length);
            const ids = (await client.trades("sim:btcusd", {{ timeout: 60 }})).map((trade) => Number(trade.id));
            client.subscribe("sim:BTCUSD");
            let [books, updates, trades] = [0, 0, 0];
            for await (const event of client) {{
                if (event.type === "trade") trades += Boolean(ids.push(Number(event.id)));
                if (event.state === "live") {{
                    [books, updates] = [books + 1, Math.max(updates, event.updates)];
                    if (updates <= 30) await new Promise((resolve) => setTimeout(resolve, 700));
                }}
                if (books > 4 && trades > 20 && updates > 30) client.close();
            }}
            console.log(JSON.stringify(ids));
        """
        ids = run_module(source, "--experimental-websocket")
    assert ids == list(range(ids[0], ids[-1] + 1))
