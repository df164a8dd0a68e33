"""Several names for the model, and template variables that hold for every request."""

from moesaic.frontend.chat_template import ChatTemplate
from tests.server.stand_in import Server, make_job, write_checkpoint


def test_the_model_answers_to_its_aliases(tmp_path):
    with Server(tmp_path, served_model_aliases=("org/b",)) as server:
        assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["stand-in", "org/b"]
        assert server.http.get("/v1/models/org/b").json()["id"] == "org/b"
        replies = [server.http.post("/v1/completions", json={"prompt": "x", "model": name}) for name in ("org/b", "c")]
    assert [reply.status_code for reply in replies] == [200, 404] and replies[0].json()["model"] == "stand-in"


def test_a_requests_variables_override_the_jobs_under_either_name(tmp_path):
    write_checkpoint(tmp_path, "{{ thinking }} {{ enable_thinking }} {{ tone }}")
    job = make_job(tmp_path, default_chat_template_kwargs={"enable_thinking": False, "tone": "dry"})
    template, messages = ChatTemplate(job, {}), [{"role": "user", "content": "x"}]
    assert template.render(messages) == "False False dry"
    assert template.render(messages, variables={"thinking": True}) == "True True dry"
    assert template.render(messages, variables={"tone": "warm"}) == "False False warm"
