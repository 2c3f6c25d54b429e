import tiny

from forerun.engine.request import Extras
from forerun.measure import grammar
from forerun.measure.arm import greedy
from forerun.measure.settings import GrammarSettings
from forerun.options import Options


def run(folder, **settings):
    return grammar.run(
        str(folder), Options(threads=1), GrammarSettings(rounds=2, **settings), lambda text: None
    )


def test_each_work_is_timed_in_each_round_and_a_random_model_is_overruled(tmp_path):
    report = run(tiny.write_folder(tmp_path, max_position_embeddings=4096), max_tokens=6)
    schema, _, call = rows = report.comparisons
    assert [x.work for x in rows] == ["schema", "tools", "call"]
    assert {len(y.samples) for x in rows for y in (x.speedup, x.first_use_speedup, x.compile_seconds)} == {2}
    assert schema.tokens == call.tokens == 6
    assert min(schema.overruled, call.overruled) > 0


def test_the_arm_with_no_grammar_follows_the_script_and_counts_where_the_model_would_not(reciting):
    engine = reciting("?abcdef")._engine
    prompt, script = engine.encode("?"), [engine.encode(x)[-1] for x in "abef"]
    job = engine.prepare(prompt, greedy(4), Extras(draft=False))
    sampler = job.choices[0].sampler = grammar._Scripted(job.params, prompt, engine.vocabulary, script)
    assert (grammar._finish(job).text, sampler.overruled) == ("abef", 1)
