SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.rb_details (
    episode_id bigint NOT NULL,
    truth text,
    metadata text,
    messages text NOT NULL,
    transcript text NOT NULL
);
CREATE TABLE public.rb_episodes (
    episode_id bigint NOT NULL,
    run_id text NOT NULL,
    superseded boolean NOT NULL,
    task text NOT NULL,
    status text NOT NULL,
    total_reward double precision,
    total_reward_kind text,
    env_reward double precision,
    env_reward_kind text,
    terminal_reward double precision,
    terminal_reward_kind text,
    score double precision,
    score_kind text,
    success boolean,
    step_count integer NOT NULL,
    "position" bigint,
    seed bigint,
    sample bigint,
    train_step bigint,
    scenario text,
    difficulty text,
    group_id text,
    split text,
    error text
);
CREATE TABLE public.rb_runs (
    run_id text NOT NULL,
    label text NOT NULL,
    kind text NOT NULL,
    status text NOT NULL,
    env_traits text NOT NULL,
    params text NOT NULL,
    provenance text NOT NULL,
    env text,
    env_version text,
    policy text,
    error text,
    checkpoint_path text,
    mlflow_run_id text,
    parent_run_id text,
    checkpoint_step bigint,
    created_at timestamp with time zone NOT NULL,
    finished_at timestamp with time zone
);
CREATE VIEW public.episode_details AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    d.truth,
    d.metadata
   FROM ((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
  WHERE (NOT e.superseded);
CREATE VIEW public.episodes AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    e.task,
    e.seed,
    e.sample,
    e.scenario,
    e.difficulty,
    e.status,
    e.error,
        CASE
            WHEN (e.status <> 'error'::text) THEN e.total_reward
            ELSE NULL::double precision
        END AS total_reward,
        CASE
            WHEN (e.status <> 'error'::text) THEN e.env_reward
            ELSE NULL::double precision
        END AS env_reward,
        CASE
            WHEN (e.status <> 'error'::text) THEN e.terminal_reward
            ELSE NULL::double precision
        END AS terminal_reward,
        CASE
            WHEN (e.status <> 'error'::text) THEN (e.success)::integer
            ELSE NULL::integer
        END AS success,
        CASE
            WHEN (e.status <> 'error'::text) THEN e.score
            ELSE NULL::double precision
        END AS score,
    e.step_count,
    e.train_step,
    e.group_id,
    e.split
   FROM (public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
  WHERE (NOT e.superseded);
CREATE TABLE public.rb_metrics (
    metric_id bigint NOT NULL,
    run_id text NOT NULL,
    superseded boolean NOT NULL,
    name text NOT NULL,
    step bigint,
    value double precision,
    value_kind text,
    logged_at timestamp with time zone NOT NULL
);
CREATE VIEW public.metrics AS
 SELECT m.run_id,
    r.label,
    m.name,
    m.step,
    m.value
   FROM (public.rb_metrics m
     JOIN public.rb_runs r ON ((r.run_id = m.run_id)))
  WHERE (NOT m.superseded);
CREATE TABLE public.rb_outcomes (
    episode_id bigint NOT NULL,
    "position" integer NOT NULL,
    name text NOT NULL,
    value double precision,
    value_kind text
);
CREATE VIEW public.outcomes AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    o.name,
        CASE
            WHEN (e.status <> 'error'::text) THEN o.value
            ELSE NULL::double precision
        END AS value
   FROM ((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_outcomes o ON ((o.episode_id = e.episode_id)))
  WHERE (NOT e.superseded);
CREATE SEQUENCE public.rb_episodes_episode_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.rb_episodes_episode_id_seq OWNED BY public.rb_episodes.episode_id;
CREATE TABLE public.rb_leases (
    run_id text NOT NULL,
    token text NOT NULL,
    machine text NOT NULL,
    pid bigint NOT NULL,
    process_started double precision NOT NULL,
    renewed_at timestamp with time zone NOT NULL,
    receipt text
);
CREATE SEQUENCE public.rb_metrics_metric_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.rb_metrics_metric_id_seq OWNED BY public.rb_metrics.metric_id;
CREATE TABLE public.rb_plans (
    run_id text NOT NULL,
    plan text NOT NULL
);
CREATE TABLE public.rb_steps (
    episode_id bigint NOT NULL,
    step integer NOT NULL,
    turn bigint,
    reward double precision,
    reward_kind text,
    done boolean,
    action_label text,
    action text,
    observation text,
    info text
);
CREATE TABLE public.rb_terms (
    episode_id bigint NOT NULL,
    "position" integer NOT NULL,
    step integer,
    term text NOT NULL,
    value double precision,
    value_kind text
);
CREATE TABLE public.rb_turns (
    episode_id bigint NOT NULL,
    turn integer NOT NULL,
    messages text NOT NULL,
    prompt_shared integer,
    prompt_start integer,
    prompt_length integer,
    completion_start integer,
    completion_length integer,
    reasoning_start integer,
    reasoning_length integer,
    finish_reason text,
    parsed_ok boolean,
    latency_s double precision,
    latency_s_kind text,
    input_tokens bigint,
    output_tokens bigint
);
CREATE TABLE public.rb_version (
    version_num character varying(32) NOT NULL
);
CREATE VIEW public.reward_terms AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    t.step,
    t.term,
        CASE
            WHEN (e.status <> 'error'::text) THEN t.value
            ELSE NULL::double precision
        END AS value
   FROM ((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_terms t ON ((t.episode_id = e.episode_id)))
  WHERE (NOT e.superseded);
CREATE VIEW public.runs AS
 SELECT r.run_id,
    r.label,
    r.kind,
    r.env,
    r.env_version,
    r.policy,
        CASE
            WHEN ((r.status = 'running'::text) AND (NOT (EXISTS ( SELECT 1
               FROM public.rb_leases l
              WHERE ((l.run_id = r.run_id) AND (l.renewed_at > (now() - '00:01:00'::interval)) AND (strpos(COALESCE(current_setting('rollbook.dead_leases'::text, true), ''::text), l.token) = 0)))))) THEN 'interrupted'::text
            ELSE r.status
        END AS status,
    r.parent_run_id,
    r.checkpoint_step,
    r.checkpoint_path,
    r.mlflow_run_id,
    r.created_at,
    r.finished_at,
    r.params,
    r.provenance
   FROM public.rb_runs r;
CREATE VIEW public.steps AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    s.step,
    s.turn,
    s.action,
    s.action_label,
    s.reward,
    (s.done)::integer AS done,
    s.observation,
    s.info
   FROM ((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_steps s ON ((s.episode_id = e.episode_id)))
  WHERE (NOT e.superseded);
CREATE VIEW public.turns AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    t.turn,
    (substr(d.transcript, 1, t.prompt_shared) || substr(d.transcript, (t.prompt_start + 1), t.prompt_length)) AS prompt,
    substr(d.transcript, (t.completion_start + 1), t.completion_length) AS completion,
    substr(d.transcript, (t.reasoning_start + 1), t.reasoning_length) AS reasoning,
    t.finish_reason,
    (t.parsed_ok)::integer AS parsed_ok,
    t.latency_s,
    t.input_tokens,
    t.output_tokens
   FROM (((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_turns t ON ((t.episode_id = e.episode_id)))
     LEFT JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
  WHERE (NOT e.superseded);
ALTER TABLE ONLY public.rb_episodes ALTER COLUMN episode_id SET DEFAULT nextval('public.rb_episodes_episode_id_seq'::regclass);
ALTER TABLE ONLY public.rb_metrics ALTER COLUMN metric_id SET DEFAULT nextval('public.rb_metrics_metric_id_seq'::regclass);
INSERT INTO public.rb_details VALUES (1, NULL, '{"last_messages":[{"role":"assistant","content":null,"tool_calls":[{"id":"call_0","type":"function","function":{"name":"book","arguments":"{not json"}}]},{"role":"tool","tool_call_id":"call_0","content":"bad arguments","is_error":true}]}', '[[{"role":"user","content":[{"type":"text","text":"Where?"},{"type":"image_url"}]}],[{"role":"assistant","content":null,"tool_calls":[{"id":"call_0","type":"function","function":{"name":"find","arguments":"{\"city\": \"Oslo\"}"}}]}],[{"role":"tool","tool_call_id":"call_0","content":0},0,10]]', 'cold ﷐0000');
INSERT INTO public.rb_details VALUES (2, NULL, NULL, '[[{"role":"system","content":0},8,6],[{"role":"user","content":0},36,2],[{"role":"assistant","content":0},27,1],[{"role":"user","content":0},36,2],[{"role":"assistant","content":0},50,1]]', 'System:
Count.

Assistant:
0

User:
go

Assistant:11

User:
go

Assistant:2');
INSERT INTO public.rb_details VALUES (3, NULL, NULL, '[]', '2 + 2?<think>Easy.</think>4');
INSERT INTO public.rb_details VALUES (4, NULL, NULL, '[]', '');
INSERT INTO public.rb_episodes VALUES (1, 'bab3f3e4e171', false, 'tools', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (2, 'bab3f3e4e171', false, 'window', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 3, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (3, 'bab3f3e4e171', false, 'plain', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (4, 'bab3f3e4e171', false, 'no turns', 'ok', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_metrics VALUES (1, 'bab3f3e4e171', false, 'episode_count', NULL, 4, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (2, 'bab3f3e4e171', false, 'error_episode_count', NULL, 0, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (3, 'bab3f3e4e171', false, 'truncated_episode_count', NULL, 0, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (4, 'bab3f3e4e171', false, 'task_count', NULL, 4, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (5, 'bab3f3e4e171', false, 'non_finite_count', NULL, 0, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (6, 'bab3f3e4e171', false, 'mean_total_reward', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (7, 'bab3f3e4e171', false, 'median_total_reward', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (8, 'bab3f3e4e171', false, 'mean_n_steps', NULL, 0.75, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (9, 'bab3f3e4e171', false, 'parsed_rate', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (10, 'bab3f3e4e171', false, 'success_rate_with_errors', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (11, 'bab3f3e4e171', false, 'success_rate', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (12, 'bab3f3e4e171', false, 'success_episode_count', NULL, 0, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (13, 'bab3f3e4e171', false, 'reward_success_correlation', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (14, 'bab3f3e4e171', false, 'mean_score', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_metrics VALUES (15, 'bab3f3e4e171', false, 'reward_score_correlation', NULL, NULL, NULL, '2026-12-29 09:22:10.626518+00');
INSERT INTO public.rb_runs VALUES ('bab3f3e4e171', 'tools', 'log', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.19.0","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.76.1","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.20.0"}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2026-12-29 09:22:10.266951+00', '2026-12-29 09:22:10.626478+00');
INSERT INTO public.rb_steps VALUES (2, 0, NULL, NULL, NULL, NULL, NULL, NULL, '"go"', NULL);
INSERT INTO public.rb_steps VALUES (2, 1, NULL, NULL, NULL, NULL, NULL, NULL, '"go"', NULL);
INSERT INTO public.rb_steps VALUES (2, 2, NULL, NULL, NULL, NULL, NULL, NULL, '"go"', NULL);
INSERT INTO public.rb_turns VALUES (1, 0, '[[0,1]]', NULL, NULL, NULL, 0, 0, NULL, NULL, 'tool_calls', NULL, NULL, NULL, 10, 3);
INSERT INTO public.rb_turns VALUES (1, 1, '[[0,3]]', NULL, NULL, NULL, 0, 0, NULL, NULL, 'length', NULL, NULL, NULL, 20, 4);
INSERT INTO public.rb_turns VALUES (2, 0, '[[0,2]]', 16, 30, 20, 27, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (2, 1, '[[0,1],[2,4]]', 50, 0, 0, 50, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 1);
INSERT INTO public.rb_turns VALUES (2, 2, '[[0,1],[4,5],[3,4]]', 27, 51, 23, 74, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 2);
INSERT INTO public.rb_turns VALUES (3, 0, '[]', 6, 0, 0, 6, 21, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_version VALUES ('0002');
SELECT pg_catalog.setval('public.rb_episodes_episode_id_seq', 4, true);
SELECT pg_catalog.setval('public.rb_metrics_metric_id_seq', 15, true);
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_episodes
    ADD CONSTRAINT rb_episodes_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_leases
    ADD CONSTRAINT rb_leases_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_pkey PRIMARY KEY (metric_id);
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_pkey PRIMARY KEY (episode_id, "position");
ALTER TABLE ONLY public.rb_plans
    ADD CONSTRAINT rb_plans_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_runs
    ADD CONSTRAINT rb_runs_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_steps
    ADD CONSTRAINT rb_steps_pkey PRIMARY KEY (episode_id, step);
ALTER TABLE ONLY public.rb_terms
    ADD CONSTRAINT rb_terms_pkey PRIMARY KEY (episode_id, "position");
ALTER TABLE ONLY public.rb_turns
    ADD CONSTRAINT rb_turns_pkey PRIMARY KEY (episode_id, turn);
ALTER TABLE ONLY public.rb_version
    ADD CONSTRAINT rb_version_pkc PRIMARY KEY (version_num);
CREATE INDEX rb_episodes_by_run ON public.rb_episodes USING btree (run_id);
CREATE UNIQUE INDEX rb_episodes_once ON public.rb_episodes USING btree (run_id, "position") WHERE (NOT superseded);
CREATE INDEX rb_metrics_by_run ON public.rb_metrics USING btree (run_id, step);
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_episodes
    ADD CONSTRAINT rb_episodes_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_leases
    ADD CONSTRAINT rb_leases_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_plans
    ADD CONSTRAINT rb_plans_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_runs
    ADD CONSTRAINT rb_runs_parent_run_id_fkey FOREIGN KEY (parent_run_id) REFERENCES public.rb_runs(run_id);
ALTER TABLE ONLY public.rb_steps
    ADD CONSTRAINT rb_steps_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_terms
    ADD CONSTRAINT rb_terms_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_turns
    ADD CONSTRAINT rb_turns_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
