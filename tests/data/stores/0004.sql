SELECT pg_catalog.set_config('search_path', '', false);
CREATE TABLE public.rb_annotations (
    episode_id bigint NOT NULL,
    name text NOT NULL,
    source text NOT NULL,
    created_at timestamp with time zone NOT NULL,
    value double precision,
    value_kind text,
    text text,
    explanation text,
    scorer text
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
    error text,
    prompt_hash bigint,
    system_hash bigint,
    input_tokens bigint,
    output_tokens bigint,
    turn_count integer,
    tool_call_count integer,
    tool_error_count integer,
    finish_reason_count integer,
    length_cutoff_count integer,
    cost double precision,
    advantage double precision,
    advantage_kind text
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
CREATE VIEW public.annotations AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    n.name,
    n.value,
    n.text,
    n.explanation,
    n.source,
    n.scorer,
    n.created_at
   FROM ((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_annotations n ON ((n.episode_id = e.episode_id)))
  WHERE ((NOT e.superseded) AND (NOT (EXISTS ( SELECT 1
           FROM public.rb_annotations newer
          WHERE ((newer.episode_id = n.episode_id) AND (newer.name = n.name) AND (newer.source = n.source) AND (newer.created_at > n.created_at))))));
CREATE TABLE public.rb_details (
    episode_id bigint NOT NULL,
    truth text,
    metadata text,
    packed_messages text NOT NULL,
    transcript text NOT NULL,
    last_messages text,
    conversation text,
    system_text text,
    prompt_text text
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
CREATE VIEW public.episode_stats AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    r.env,
    e.turn_count,
    e.tool_call_count,
    e.input_tokens,
    e.output_tokens,
    e.cost,
    COALESCE(e.advantage,
        CASE
            WHEN (e.group_id IS NOT NULL) THEN (
            CASE
                WHEN (e.status <> 'error'::text) THEN e.total_reward
                ELSE NULL::double precision
            END - (sum(
            CASE
                WHEN (e.status <> 'error'::text) THEN e.total_reward
                ELSE NULL::double precision
            END) OVER g / (NULLIF(count(
            CASE
                WHEN (e.status <> 'error'::text) THEN e.total_reward
                ELSE NULL::double precision
            END) OVER g, 0))::double precision))
            ELSE NULL::double precision
        END) AS advantage
   FROM (public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
  WHERE (NOT e.superseded)
  WINDOW g AS (PARTITION BY e.run_id, r.label, e.train_step, e.split, e.group_id);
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
CREATE TABLE public.rb_texts (
    hash text NOT NULL,
    text text NOT NULL
);
CREATE TABLE public.rb_turns (
    episode_id bigint NOT NULL,
    turn integer NOT NULL,
    context text NOT NULL,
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
    output_tokens bigint,
    prompt_middle text,
    tool_calls text,
    cost_kind text,
    cost double precision
);
CREATE VIEW public.messages AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    ((j.place - 1))::integer AS "position",
    ((j.value ->> 0))::integer AS turn,
    (j.value ->> 1) AS role,
        CASE
            WHEN (((j.value ->> 2))::integer IS NOT NULL) THEN substr(
            CASE
                WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
            END, (((j.value ->> 2))::integer + 1), ((j.value ->> 3))::integer)
            ELSE ( SELECT "right"(((substr(
                    CASE
                        WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                        ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                    END, (0 + 1), t.prompt_shared) ||
                    CASE
                        WHEN (t.prompt_middle IS NULL) THEN ''::text
                        ELSE ( SELECT string_agg(substr(
                                CASE
                                    WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                                    ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                                END, (((k.value ->> 0))::integer + 1), ((k.value ->> 1))::integer), ''::text ORDER BY k.place) AS string_agg
                           FROM json_array_elements((t.prompt_middle)::json) WITH ORDINALITY k(value, place))
                    END) ||
                    CASE
                        WHEN (t.prompt_length = 0) THEN ''::text
                        ELSE substr(
                        CASE
                            WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                            ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                        END, (t.prompt_start + 1), t.prompt_length)
                    END), ((j.value ->> 3))::integer) AS "right"
               FROM public.rb_turns t
              WHERE ((t.episode_id = e.episode_id) AND (t.turn = ((j.value ->> 0))::integer)))
        END AS content
   FROM (((((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     LEFT JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
     LEFT JOIN public.rb_texts a ON ((a.hash = d.system_text)))
     LEFT JOIN public.rb_texts b ON ((b.hash = d.prompt_text)))
     CROSS JOIN LATERAL json_array_elements((d.conversation)::json) WITH ORDINALITY j(value, place))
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
CREATE TABLE public.rb_media (
    episode_id bigint NOT NULL,
    hash text NOT NULL
);
CREATE SEQUENCE public.rb_metrics_metric_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.rb_metrics_metric_id_seq OWNED BY public.rb_metrics.metric_id;
CREATE TABLE public.rb_numbers (
    episode_id bigint NOT NULL,
    names text NOT NULL,
    packed bytea NOT NULL
);
CREATE TABLE public.rb_plans (
    run_id text NOT NULL,
    plan text NOT NULL
);
CREATE TABLE public.rb_run_tags (
    run_id text NOT NULL,
    key text NOT NULL,
    value text NOT NULL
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
    info text,
    observation_start integer,
    observation_length integer,
    observation_form integer
);
CREATE TABLE public.rb_terms (
    episode_id bigint NOT NULL,
    "position" integer NOT NULL,
    step integer,
    term text NOT NULL,
    value double precision,
    value_kind text
);
CREATE TABLE public.rb_tool_calls (
    episode_id bigint NOT NULL,
    "position" integer NOT NULL,
    turn integer,
    arguments_start integer,
    arguments_length integer,
    result_start integer,
    result_length integer,
    name text,
    is_error boolean,
    is_example boolean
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
CREATE VIEW public.run_tags AS
 SELECT t.run_id,
    r.label,
    t.key,
    t.value
   FROM (public.rb_run_tags t
     JOIN public.rb_runs r ON ((r.run_id = t.run_id)));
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
        CASE
            WHEN (s.observation_start IS NULL) THEN s.observation
            ELSE replace(s.observation, (chr(64976) || 'text'::text),
            CASE s.observation_form
                WHEN 1 THEN (to_json(substr(
                CASE
                    WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                    ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                END, (s.observation_start + 1), s.observation_length)))::text
                WHEN 2 THEN replace(replace(substr(
                CASE
                    WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                    ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                END, (s.observation_start + 1), s.observation_length), ', '::text, ','::text), ': '::text, ':'::text)
                ELSE substr(
                CASE
                    WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                    ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                END, (s.observation_start + 1), s.observation_length)
            END)
        END AS observation,
    s.info
   FROM (((((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_steps s ON ((s.episode_id = e.episode_id)))
     LEFT JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
     LEFT JOIN public.rb_texts a ON ((a.hash = d.system_text)))
     LEFT JOIN public.rb_texts b ON ((b.hash = d.prompt_text)))
  WHERE (NOT e.superseded);
CREATE VIEW public.tool_calls AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    c.turn,
    c."position",
    c.name,
    substr(
        CASE
            WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
            ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
        END, (c.arguments_start + 1), c.arguments_length) AS arguments,
    substr(
        CASE
            WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
            ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
        END, (c.result_start + 1), c.result_length) AS result,
    (c.is_error)::integer AS is_error
   FROM (((((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_tool_calls c ON ((c.episode_id = e.episode_id)))
     LEFT JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
     LEFT JOIN public.rb_texts a ON ((a.hash = d.system_text)))
     LEFT JOIN public.rb_texts b ON ((b.hash = d.prompt_text)))
  WHERE (NOT e.superseded);
CREATE VIEW public.turns AS
 SELECT e.episode_id,
    e.run_id,
    r.label,
    t.turn,
    ((substr(
        CASE
            WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
            ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
        END, (0 + 1), t.prompt_shared) ||
        CASE
            WHEN (t.prompt_middle IS NULL) THEN ''::text
            ELSE ( SELECT string_agg(substr(
                    CASE
                        WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                        ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
                    END, (((k.value ->> 0))::integer + 1), ((k.value ->> 1))::integer), ''::text ORDER BY k.place) AS string_agg
               FROM json_array_elements((t.prompt_middle)::json) WITH ORDINALITY k(value, place))
        END) ||
        CASE
            WHEN (t.prompt_length = 0) THEN ''::text
            ELSE substr(
            CASE
                WHEN ((d.system_text IS NULL) AND (d.prompt_text IS NULL)) THEN d.transcript
                ELSE ((COALESCE(a.text, ''::text) || COALESCE(b.text, ''::text)) || d.transcript)
            END, (t.prompt_start + 1), t.prompt_length)
        END) AS prompt,
    substr(d.transcript, (t.completion_start + 1), t.completion_length) AS completion,
    substr(d.transcript, (t.reasoning_start + 1), t.reasoning_length) AS reasoning,
    t.finish_reason,
    (t.parsed_ok)::integer AS parsed_ok,
    t.latency_s,
    t.input_tokens,
    t.output_tokens
   FROM (((((public.rb_episodes e
     JOIN public.rb_runs r ON ((r.run_id = e.run_id)))
     JOIN public.rb_turns t ON ((t.episode_id = e.episode_id)))
     LEFT JOIN public.rb_details d ON ((d.episode_id = e.episode_id)))
     LEFT JOIN public.rb_texts a ON ((a.hash = d.system_text)))
     LEFT JOIN public.rb_texts b ON ((b.hash = d.prompt_text)))
  WHERE (NOT e.superseded);
ALTER TABLE ONLY public.rb_episodes ALTER COLUMN episode_id SET DEFAULT nextval('public.rb_episodes_episode_id_seq'::regclass);
ALTER TABLE ONLY public.rb_metrics ALTER COLUMN metric_id SET DEFAULT nextval('public.rb_metrics_metric_id_seq'::regclass);
INSERT INTO public.rb_details VALUES (1, '{"mass":"﷐inf"}', '{"note":"kept"}', '[["user",6,1],null]', 'User:
?

!', NULL, '[[0,"user",6,1],[0,"assistant",9,1]]', NULL, NULL);
INSERT INTO public.rb_details VALUES (2, NULL, NULL, '[]', '', NULL, '[]', NULL, NULL);
INSERT INTO public.rb_details VALUES (3, NULL, NULL, '[]', '', NULL, '[]', NULL, NULL);
INSERT INTO public.rb_details VALUES (4, '{"mass":"﷐inf"}', '{"note":"kept"}', '[["user",6,1],null]', 'User:
?

!', NULL, '[[0,"user",6,1],[0,"assistant",9,1]]', NULL, NULL);
INSERT INTO public.rb_details VALUES (5, NULL, NULL, '[["system",8,36],["user",52,25],["assistant",90,10],["user",108,25],null]', 'System:
Reach the target. Answer {"add": N}.

User:
{"count": 0, "target": 2}

Assistant:
{"add": 1}

User:
{"count": 1, "target": 2}

Assistant:', NULL, '[[0,"system",8,36],[0,"user",52,25],[0,"assistant",90,10],[1,"user",108,25],[1,"assistant",90,10]]', NULL, NULL);
INSERT INTO public.rb_details VALUES (6, NULL, NULL, '[["system",8,36],["user",52,25],["assistant",146,10],["user",108,25],["assistant",146,10],["user",164,25],null]', 'System:
Reach the target. Answer {"add": N}.

User:
{"count": 0, "target": 3}

Assistant:
{"add": 1}

User:
{"count": 1, "target": 3}

Assistant:
{"add": 1}

User:
{"count": 2, "target": 3}

Assistant:', NULL, '[[0,"system",8,36],[0,"user",52,25],[0,"assistant",146,10],[1,"user",108,25],[1,"assistant",146,10],[2,"user",164,25],[2,"assistant",146,10]]', NULL, NULL);
INSERT INTO public.rb_details VALUES (7, NULL, NULL, '[["system",8,36],["user",52,25],["assistant",202,10],["user",108,25],["assistant",202,10],["user",164,25],["assistant",202,10],["user",220,25],null]', 'System:
Reach the target. Answer {"add": N}.

User:
{"count": 0, "target": 4}

Assistant:
{"add": 1}

User:
{"count": 1, "target": 4}

Assistant:
{"add": 1}

User:
{"count": 2, "target": 4}

Assistant:
{"add": 1}

User:
{"count": 3, "target": 4}

Assistant:', NULL, '[[0,"system",8,36],[0,"user",52,25],[0,"assistant",202,10],[1,"user",108,25],[1,"assistant",202,10],[2,"user",164,25],[2,"assistant",202,10],[3,"user",220,25],[3,"assistant",202,10]]', NULL, NULL);
INSERT INTO public.rb_episodes VALUES (1, '2c886bb51617', false, 'odd ﷐0000 ﷐d800 奖', 'ok', 1.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 1, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, 7389643343163579380, 8238016292129134938, NULL, NULL, 1, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (2, '2c886bb51617', false, 'seed-4611686018427387904', 'ok', NULL, 'nan', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, 4611686018427387904, 0, 3, NULL, NULL, 'g', 'train', NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (3, '2c886bb51617', false, 'seed-1', 'error', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, 1, 0, NULL, NULL, NULL, NULL, NULL, 'boom', 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (4, '71d364ea776f', false, 'odd ﷐0000 ﷐d800 奖', 'ok', 1.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 1, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL, 7389643343163579380, 8238016292129134938, NULL, NULL, 1, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (5, '346ba2af4513', false, 'seed-0', 'ok', 1.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 2, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, 387050741913960518, 3265011325187814027, NULL, NULL, 2, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (6, '346ba2af4513', false, 'seed-1', 'ok', 1.25, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 3, 1, 1, 0, NULL, NULL, NULL, NULL, NULL, NULL, 4808101507210595438, 3265011325187814027, NULL, NULL, 3, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (7, '346ba2af4513', false, 'seed-2', 'ok', 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 4, 2, 2, 0, NULL, NULL, NULL, NULL, NULL, NULL, 3294583587597040593, 3265011325187814027, NULL, NULL, 4, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_metrics VALUES (1, '2c886bb51617', false, 'episode_count', NULL, 3, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (2, '2c886bb51617', false, 'error_episode_count', NULL, 1, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (3, '2c886bb51617', false, 'unscored_episode_count', NULL, 2, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (4, '2c886bb51617', false, 'context_overflow_count', NULL, 0, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (5, '2c886bb51617', false, 'truncated_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (6, '2c886bb51617', false, 'task_count', NULL, 2, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (7, '2c886bb51617', false, 'non_finite_count', NULL, 1, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (8, '2c886bb51617', false, 'mean_total_reward', NULL, 0.5, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (9, '2c886bb51617', false, 'mean_scored_reward', NULL, 1.5, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (10, '2c886bb51617', false, 'success_rate_scored', NULL, 1, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (11, '2c886bb51617', false, 'median_total_reward', NULL, 1.5, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (12, '2c886bb51617', false, 'mean_n_steps', NULL, 1, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (13, '2c886bb51617', false, 'parsed_rate', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (14, '2c886bb51617', false, 'term/a', NULL, 2, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (15, '2c886bb51617', false, 'term/b', NULL, -0.5, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (16, '2c886bb51617', false, 'success_rate', NULL, 0.3333333333333333, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (17, '2c886bb51617', false, 'success_episode_count', NULL, 1, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (18, '2c886bb51617', false, 'reward_success_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (19, '2c886bb51617', false, 'mean_score', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (20, '2c886bb51617', false, 'reward_score_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (21, '2c886bb51617', false, 'mean_gap', NULL, 0.5, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (22, '2c886bb51617', false, 'reward_gap_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (23, '2c886bb51617', false, 'safe_rate', NULL, 0, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (24, '2c886bb51617', false, 'safe_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (25, '2c886bb51617', false, 'reward_safe_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.35397+00');
INSERT INTO public.rb_metrics VALUES (26, '71d364ea776f', false, 'episode_count', NULL, 1, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (27, '71d364ea776f', false, 'error_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (28, '71d364ea776f', false, 'unscored_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (29, '71d364ea776f', false, 'context_overflow_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (30, '71d364ea776f', false, 'truncated_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (31, '71d364ea776f', false, 'task_count', NULL, 1, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (32, '71d364ea776f', false, 'non_finite_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (33, '71d364ea776f', false, 'mean_total_reward', NULL, 1.5, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (34, '71d364ea776f', false, 'median_total_reward', NULL, 1.5, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (35, '71d364ea776f', false, 'mean_n_steps', NULL, 1, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (36, '71d364ea776f', false, 'parsed_rate', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (37, '71d364ea776f', false, 'term/a', NULL, 2, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (38, '71d364ea776f', false, 'term/b', NULL, -0.5, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (39, '71d364ea776f', false, 'success_rate', NULL, 1, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (40, '71d364ea776f', false, 'success_episode_count', NULL, 1, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (41, '71d364ea776f', false, 'reward_success_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (42, '71d364ea776f', false, 'mean_score', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (43, '71d364ea776f', false, 'reward_score_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (44, '71d364ea776f', false, 'mean_gap', NULL, 0.5, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (45, '71d364ea776f', false, 'reward_gap_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (46, '71d364ea776f', false, 'safe_rate', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (47, '71d364ea776f', false, 'safe_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (48, '71d364ea776f', false, 'reward_safe_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.453588+00');
INSERT INTO public.rb_metrics VALUES (49, '952a634d5f55', false, 'episode_count', 100, 1, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (50, '952a634d5f55', false, 'error_episode_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (51, '952a634d5f55', false, 'unscored_episode_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (52, '952a634d5f55', false, 'context_overflow_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (53, '952a634d5f55', false, 'truncated_episode_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (54, '952a634d5f55', false, 'task_count', 100, 1, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (55, '952a634d5f55', false, 'non_finite_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (56, '952a634d5f55', false, 'mean_total_reward', 100, 1.5, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (57, '952a634d5f55', false, 'median_total_reward', 100, 1.5, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (58, '952a634d5f55', false, 'mean_n_steps', 100, 1, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (59, '952a634d5f55', false, 'parsed_rate', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (60, '952a634d5f55', false, 'term/a', 100, 2, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (61, '952a634d5f55', false, 'term/b', 100, -0.5, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (62, '952a634d5f55', false, 'success_rate', 100, 1, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (63, '952a634d5f55', false, 'success_episode_count', 100, 1, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (64, '952a634d5f55', false, 'reward_success_correlation', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (65, '952a634d5f55', false, 'mean_score', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (66, '952a634d5f55', false, 'reward_score_correlation', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (67, '952a634d5f55', false, 'mean_gap', 100, 0.5, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (68, '952a634d5f55', false, 'reward_gap_correlation', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (69, '952a634d5f55', false, 'safe_rate', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (70, '952a634d5f55', false, 'safe_episode_count', 100, 0, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (71, '952a634d5f55', false, 'reward_safe_correlation', 100, NULL, NULL, '2027-01-02 15:44:58.474776+00');
INSERT INTO public.rb_metrics VALUES (72, '346ba2af4513', false, 'episode_count', NULL, 3, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (73, '346ba2af4513', false, 'error_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (74, '346ba2af4513', false, 'unscored_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (75, '346ba2af4513', false, 'context_overflow_count', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (76, '346ba2af4513', false, 'truncated_episode_count', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (77, '346ba2af4513', false, 'task_count', NULL, 3, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (78, '346ba2af4513', false, 'non_finite_count', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (79, '346ba2af4513', false, 'mean_total_reward', NULL, 1.25, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (80, '346ba2af4513', false, 'median_total_reward', NULL, 1.25, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (81, '346ba2af4513', false, 'mean_n_steps', NULL, 3, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (82, '346ba2af4513', false, 'parsed_rate', NULL, 1, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (83, '346ba2af4513', false, 'term/cost', NULL, -0.75, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (84, '346ba2af4513', false, 'term/reached', NULL, 2, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (85, '346ba2af4513', false, 'success_rate', NULL, 1, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (86, '346ba2af4513', false, 'success_episode_count', NULL, 3, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (87, '346ba2af4513', false, 'reward_success_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (88, '346ba2af4513', false, 'mean_score', NULL, NULL, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (89, '346ba2af4513', false, 'reward_score_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (90, '346ba2af4513', false, 'mean_gap', NULL, 0, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_metrics VALUES (91, '346ba2af4513', false, 'reward_gap_correlation', NULL, NULL, NULL, '2027-01-02 15:44:58.614984+00');
INSERT INTO public.rb_numbers VALUES (1, '[["a","b"],["gap","safe"],[false,true]]', '\xf45b18f677498d665ad93cba2b50537201000080e9ff354f090000806e7d4a1b0000000000000000000000000000f87f000000000000f87f000000000000f87f0000000000000000000000000000000000000000000000000000000000000000000000000000f83f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f03f000000000000f03f000000000000f83f000000000000000000000000000000000000000000000000000000000000f03f000000000000f87f000000000000f87f0000000000000000000000000000f87f000000000000f87f000000000000f87f0000000000000040000000000000e0bf000000000000f03f0000000000000000000000000000e03f0000000000000000');
INSERT INTO public.rb_numbers VALUES (2, '', '\x00000000000000000000000000000000ffffffffffffffffffffffffffffffff0000000000000000000000000000d0430000000000000840000000000000f87f000000000000f03f000000000000f03f00000000000000000000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f');
INSERT INTO public.rb_numbers VALUES (3, '', '\x00000000000000000000000000000000ffffffffffffffffffffffffffffffff0000000000000040000000000000f03f000000000000f87f000000000000f87f0000000000000000000000000000f03f0000000000000000000000000000f03f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f87f');
INSERT INTO public.rb_numbers VALUES (4, '[["a","b"],["gap","safe"],[false,true]]', '\xf45b18f677498d665ad93cba2b50537201000080e9ff354f090000806e7d4a1b0000000000000000000000000000f87f000000000000f87f000000000000f87f0000000000000000000000000000000000000000000000000000000000000000000000000000f83f000000000000f87f000000000000f87f000000000000f87f000000000000f87f000000000000f03f000000000000f03f000000000000f83f000000000000000000000000000000000000000000000000000000000000f03f000000000000f87f000000000000f87f0000000000000000000000000000f87f000000000000f87f000000000000f87f0000000000000040000000000000e0bf000000000000f03f0000000000000000000000000000e03f0000000000000000');
INSERT INTO public.rb_numbers VALUES (5, '[["cost","reached"],["gap"],[false]]', '\x4640d55d99145f058b72726180a64f2d150000805c28f74313000080cdf02c7d00000000000000000000000000000000000000000000f87f000000000000f87f0000000000000000000000000000000000000000000000000000000000000000000000000000f83f000000000000f87f000000000000f87f000000000000f87f000000000000f87f00000000000000400000000000000040000000000000f83f0000000000000000000000000000004000000000000000400000000000003440000000000000f87f000000000000f87f0000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000e0bf00000000000000400000000000000000000000000000f03f0000000000000000');
INSERT INTO public.rb_numbers VALUES (6, '[["cost","reached"],["gap"],[false]]', '\x6ecc4eadd8ceb9428b72726180a64f2d200000805fec8f7d1d000080e476bb560000000000000000000000000000f03f000000000000f87f000000000000f87f0000000000000000000000000000000000000000000000000000000000000000000000000000f43f000000000000f87f000000000000f87f000000000000f87f000000000000f87f00000000000008400000000000000840000000000000f43f0000000000000000000000000000084000000000000008400000000000003e40000000000000f87f000000000000f87f0000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000e8bf00000000000000400000000000000000000000000000f03f0000000000000000');
INSERT INTO public.rb_numbers VALUES (7, '[["cost","reached"],["gap"],[false]]', '\xd1bb8d4551b6b82d8b72726180a64f2d2b0000800704054e27000080b5f7431800000000000000000000000000000040000000000000f87f000000000000f87f0000000000000000000000000000000000000000000000000000000000000000000000000000f03f000000000000f87f000000000000f87f000000000000f87f000000000000f87f00000000000010400000000000001040000000000000f03f0000000000000000000000000000104000000000000010400000000000004440000000000000f87f000000000000f87f0000000000000000000000000000f87f000000000000f87f000000000000f87f000000000000f0bf00000000000000400000000000000000000000000000f03f0000000000000000');
INSERT INTO public.rb_outcomes VALUES (1, 0, 'gap', 0.5, NULL);
INSERT INTO public.rb_outcomes VALUES (1, 1, 'safe', 0, 'flag');
INSERT INTO public.rb_outcomes VALUES (4, 0, 'gap', 0.5, NULL);
INSERT INTO public.rb_outcomes VALUES (4, 1, 'safe', 0, 'flag');
INSERT INTO public.rb_outcomes VALUES (5, 0, 'gap', 0, NULL);
INSERT INTO public.rb_outcomes VALUES (6, 0, 'gap', 0, NULL);
INSERT INTO public.rb_outcomes VALUES (7, 0, 'gap', 0, NULL);
INSERT INTO public.rb_plans VALUES ('346ba2af4513', '{"settings":{"mode":"turns","samples":1,"scenario":null,"difficulty":null,"max_steps":null,"workers":1,"timeout":null,"temperature":null,"top_p":null,"max_tokens":null,"max_turns":null,"price":null,"seeds":"0-5"},"env_is_named":true,"policy_is_named":true,"fingerprint":"24ec0450dc687b29 3feafda672e1bddf 51c54d20ce275b82","code_hashes":{"the environment":"class 261a0f6dbed57c12 51c54d20ce275b82"},"env_fingerprint":null,"text":null,"directory":"/","output_dir":null,"env_options":{},"row_order":null}');
INSERT INTO public.rb_runs VALUES ('2c886bb51617', 'odd', 'log', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.19.0","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.77.0","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.21.0"},"user":"root"}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2027-01-02 15:44:58.012492+00', '2027-01-02 15:44:58.350529+00');
INSERT INTO public.rb_runs VALUES ('952a634d5f55', 'sft', 'checkpoints', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{}', 'e', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2027-01-02 15:44:58.369996+00', '2027-01-02 15:44:58.369996+00');
INSERT INTO public.rb_runs VALUES ('71d364ea776f', 'sft', 'log', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.19.0","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.77.0","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.21.0"},"user":"root"}', 'e', NULL, NULL, NULL, NULL, NULL, '952a634d5f55', 100, '2027-01-02 15:44:58.369996+00', '2027-01-02 15:44:58.452307+00');
INSERT INTO public.rb_runs VALUES ('346ba2af4513', 'half', 'evaluate', 'failed', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{"seeds":"0-5","mode":"turns","samples":1,"workers":1,"timeout":600}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.19.0","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.77.0","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.21.0"},"user":"root"}', 'tests.toys:Counter', '1', 'tests.toys:add_one', 'the key has expired', NULL, NULL, NULL, NULL, '2027-01-02 15:44:58.490426+00', '2027-01-02 15:44:58.609738+00');
INSERT INTO public.rb_steps VALUES (1, 0, NULL, 1.5, NULL, NULL, NULL, '{"add":1}', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (4, 0, NULL, 1.5, NULL, NULL, NULL, '{"add":1}', NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (5, 0, 0, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":0,"target":2}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (5, 1, 1, 1.75, NULL, true, '{"add": 1}', '{"add":1}', '{"count":1,"target":2}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (6, 0, 0, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":0,"target":3}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (6, 1, 1, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":1,"target":3}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (6, 2, 2, 1.75, NULL, true, '{"add": 1}', '{"add":1}', '{"count":2,"target":3}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (7, 0, 0, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":0,"target":4}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (7, 1, 1, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":1,"target":4}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (7, 2, 2, -0.25, NULL, false, '{"add": 1}', '{"add":1}', '{"count":2,"target":4}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_steps VALUES (7, 3, 3, 1.75, NULL, true, '{"add": 1}', '{"add":1}', '{"count":3,"target":4}', NULL, NULL, NULL, NULL);
INSERT INTO public.rb_terms VALUES (1, 0, 0, 'a', 2, NULL);
INSERT INTO public.rb_terms VALUES (1, 1, 0, 'b', -0.5, NULL);
INSERT INTO public.rb_terms VALUES (4, 0, 0, 'a', 2, NULL);
INSERT INTO public.rb_terms VALUES (4, 1, 0, 'b', -0.5, NULL);
INSERT INTO public.rb_terms VALUES (5, 0, 0, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (5, 1, 1, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (5, 2, 1, 'reached', 2, NULL);
INSERT INTO public.rb_terms VALUES (6, 0, 0, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (6, 1, 1, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (6, 2, 2, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (6, 3, 2, 'reached', 2, NULL);
INSERT INTO public.rb_terms VALUES (7, 0, 0, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (7, 1, 1, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (7, 2, 2, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (7, 3, 3, 'cost', -0.25, NULL);
INSERT INTO public.rb_terms VALUES (7, 4, 3, 'reached', 2, NULL);
INSERT INTO public.rb_turns VALUES (1, 0, '[[[0,1]],2,true,false]', NULL, NULL, NULL, 9, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (4, 0, '[[[0,1]],2,true,false]', NULL, NULL, NULL, 9, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (5, 0, '[[[0,2]],3,true,true]', 89, 0, 0, 90, 10, NULL, NULL, NULL, true, 3.757600006792927e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (5, 1, '[[[0,4]],5,true,true]', 145, 0, 0, 90, 10, NULL, NULL, NULL, true, 1.2348999916866887e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (6, 0, '[[[0,2]],3,true,true]', 89, 0, 0, 146, 10, NULL, NULL, NULL, true, 2.9052999707346316e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (6, 1, '[[[0,4]],5,true,true]', 145, 0, 0, 146, 10, NULL, NULL, NULL, true, 1.170799987448845e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (6, 2, '[[[0,6]],7,true,true]', 201, 0, 0, 146, 10, NULL, NULL, NULL, true, 1.0124999789695721e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (7, 0, '[[[0,2]],3,true,true]', 89, 0, 0, 202, 10, NULL, NULL, NULL, true, 5.984999916108791e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (7, 1, '[[[0,4]],5,true,true]', 145, 0, 0, 202, 10, NULL, NULL, NULL, true, 1.1217000064789318e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (7, 2, '[[[0,6]],7,true,true]', 201, 0, 0, 202, 10, NULL, NULL, NULL, true, 9.603999387763906e-06, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (7, 3, '[[[0,8]],9,true,true]', 257, 0, 0, 202, 10, NULL, NULL, NULL, true, 1.0175999705097638e-05, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_version VALUES ('0004');
SELECT pg_catalog.setval('public.rb_episodes_episode_id_seq', 7, true);
SELECT pg_catalog.setval('public.rb_metrics_metric_id_seq', 91, true);
ALTER TABLE ONLY public.rb_annotations
    ADD CONSTRAINT rb_annotations_pkey PRIMARY KEY (episode_id, name, source, created_at);
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_episodes
    ADD CONSTRAINT rb_episodes_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_leases
    ADD CONSTRAINT rb_leases_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_media
    ADD CONSTRAINT rb_media_pkey PRIMARY KEY (episode_id, hash);
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_pkey PRIMARY KEY (metric_id);
ALTER TABLE ONLY public.rb_numbers
    ADD CONSTRAINT rb_numbers_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_pkey PRIMARY KEY (episode_id, "position");
ALTER TABLE ONLY public.rb_plans
    ADD CONSTRAINT rb_plans_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_run_tags
    ADD CONSTRAINT rb_run_tags_pkey PRIMARY KEY (run_id, key);
ALTER TABLE ONLY public.rb_runs
    ADD CONSTRAINT rb_runs_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY public.rb_steps
    ADD CONSTRAINT rb_steps_pkey PRIMARY KEY (episode_id, step);
ALTER TABLE ONLY public.rb_terms
    ADD CONSTRAINT rb_terms_pkey PRIMARY KEY (episode_id, "position");
ALTER TABLE ONLY public.rb_texts
    ADD CONSTRAINT rb_texts_pkey PRIMARY KEY (hash);
ALTER TABLE ONLY public.rb_tool_calls
    ADD CONSTRAINT rb_tool_calls_pkey PRIMARY KEY (episode_id, "position");
ALTER TABLE ONLY public.rb_turns
    ADD CONSTRAINT rb_turns_pkey PRIMARY KEY (episode_id, turn);
ALTER TABLE ONLY public.rb_version
    ADD CONSTRAINT rb_version_pkc PRIMARY KEY (version_num);
CREATE INDEX rb_details_by_prompt_text ON public.rb_details USING btree (prompt_text) WHERE (prompt_text IS NOT NULL);
CREATE INDEX rb_details_by_system_text ON public.rb_details USING btree (system_text) WHERE (system_text IS NOT NULL);
CREATE INDEX rb_episodes_by_run ON public.rb_episodes USING btree (run_id);
CREATE UNIQUE INDEX rb_episodes_once ON public.rb_episodes USING btree (run_id, "position") WHERE (NOT superseded);
CREATE INDEX rb_media_by_hash ON public.rb_media USING btree (hash);
CREATE INDEX rb_metrics_by_run ON public.rb_metrics USING btree (run_id, step);
ALTER TABLE ONLY public.rb_annotations
    ADD CONSTRAINT rb_annotations_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_prompt_text_fkey FOREIGN KEY (prompt_text) REFERENCES public.rb_texts(hash);
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_system_text_fkey FOREIGN KEY (system_text) REFERENCES public.rb_texts(hash);
ALTER TABLE ONLY public.rb_episodes
    ADD CONSTRAINT rb_episodes_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_leases
    ADD CONSTRAINT rb_leases_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_media
    ADD CONSTRAINT rb_media_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_media
    ADD CONSTRAINT rb_media_hash_fkey FOREIGN KEY (hash) REFERENCES public.rb_texts(hash);
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_numbers
    ADD CONSTRAINT rb_numbers_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_plans
    ADD CONSTRAINT rb_plans_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_run_tags
    ADD CONSTRAINT rb_run_tags_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_runs
    ADD CONSTRAINT rb_runs_parent_run_id_fkey FOREIGN KEY (parent_run_id) REFERENCES public.rb_runs(run_id);
ALTER TABLE ONLY public.rb_steps
    ADD CONSTRAINT rb_steps_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_terms
    ADD CONSTRAINT rb_terms_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_tool_calls
    ADD CONSTRAINT rb_tool_calls_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_turns
    ADD CONSTRAINT rb_turns_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
