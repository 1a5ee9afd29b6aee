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
CREATE SEQUENCE public.rb_metrics_metric_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.rb_metrics_metric_id_seq OWNED BY public.rb_metrics.metric_id;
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
 SELECT rb_runs.run_id,
    rb_runs.label,
    rb_runs.kind,
    rb_runs.env,
    rb_runs.env_version,
    rb_runs.policy,
    rb_runs.status,
    rb_runs.parent_run_id,
    rb_runs.checkpoint_step,
    rb_runs.checkpoint_path,
    rb_runs.mlflow_run_id,
    rb_runs.created_at,
    rb_runs.finished_at,
    rb_runs.params,
    rb_runs.provenance
   FROM public.rb_runs;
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
INSERT INTO public.rb_details VALUES (1, '{"mass":"﷐inf"}', '{"note":"kept"}', '[[{"role":"user","content":0},0,1]]', '?!');
INSERT INTO public.rb_details VALUES (2, NULL, NULL, '[]', '');
INSERT INTO public.rb_details VALUES (3, NULL, NULL, '[]', '');
INSERT INTO public.rb_details VALUES (4, '{"mass":"﷐inf"}', '{"note":"kept"}', '[[{"role":"user","content":0},0,1]]', '?!');
INSERT INTO public.rb_details VALUES (5, NULL, NULL, '[]', '');
INSERT INTO public.rb_details VALUES (6, NULL, NULL, '[]', '');
INSERT INTO public.rb_details VALUES (7, NULL, NULL, '[]', '');
INSERT INTO public.rb_episodes VALUES (1, '6fb810568320', false, 'odd ﷐0000 ﷐d800 奖', 'ok', 1.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 1, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (2, '6fb810568320', false, 'seed-4611686018427387904', 'ok', NULL, 'nan', NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, 4611686018427387904, 0, 3, NULL, NULL, 'g', 'train', NULL);
INSERT INTO public.rb_episodes VALUES (3, '6fb810568320', false, 'seed-1', 'error', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, NULL, 1, 0, NULL, NULL, NULL, NULL, NULL, 'boom');
INSERT INTO public.rb_episodes VALUES (4, '5540158acb14', false, 'odd ﷐0000 ﷐d800 奖', 'ok', 1.5, NULL, NULL, NULL, NULL, NULL, NULL, NULL, true, 1, NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_episodes VALUES (5, '713c7a0b8ad2', false, 'seed-0', 'error', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, 0, 0, NULL, NULL, NULL, NULL, NULL, 'AttributeError: ''Counter'' object has no attribute ''start'' (saved_stores.py, line 40, in reset)');
INSERT INTO public.rb_episodes VALUES (6, '713c7a0b8ad2', false, 'seed-1', 'error', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 1, 1, 0, NULL, NULL, NULL, NULL, NULL, 'AttributeError: ''Counter'' object has no attribute ''start'' (saved_stores.py, line 40, in reset)');
INSERT INTO public.rb_episodes VALUES (7, '713c7a0b8ad2', false, 'seed-2', 'error', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 2, 2, 0, NULL, NULL, NULL, NULL, NULL, 'AttributeError: ''Counter'' object has no attribute ''start'' (saved_stores.py, line 40, in reset)');
INSERT INTO public.rb_metrics VALUES (1, '6fb810568320', false, 'episode_count', NULL, 3, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (2, '6fb810568320', false, 'error_episode_count', NULL, 1, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (3, '6fb810568320', false, 'truncated_episode_count', NULL, 0, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (4, '6fb810568320', false, 'task_count', NULL, 2, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (5, '6fb810568320', false, 'non_finite_count', NULL, 1, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (6, '6fb810568320', false, 'mean_total_reward', NULL, 1.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (7, '6fb810568320', false, 'median_total_reward', NULL, 1.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (8, '6fb810568320', false, 'mean_n_steps', NULL, 0.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (9, '6fb810568320', false, 'parsed_rate', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (10, '6fb810568320', false, 'success_rate_with_errors', NULL, 0.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (11, '6fb810568320', false, 'term/a', NULL, 2, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (12, '6fb810568320', false, 'term/b', NULL, -0.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (13, '6fb810568320', false, 'success_rate', NULL, 1, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (14, '6fb810568320', false, 'success_episode_count', NULL, 1, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (15, '6fb810568320', false, 'reward_success_correlation', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (16, '6fb810568320', false, 'mean_score', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (17, '6fb810568320', false, 'reward_score_correlation', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (18, '6fb810568320', false, 'mean_gap', NULL, 0.5, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (19, '6fb810568320', false, 'reward_gap_correlation', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (20, '6fb810568320', false, 'safe_rate', NULL, 0, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (21, '6fb810568320', false, 'safe_episode_count', NULL, 0, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (22, '6fb810568320', false, 'reward_safe_correlation', NULL, NULL, NULL, '2026-12-25 14:53:36.84342+00');
INSERT INTO public.rb_metrics VALUES (23, '5540158acb14', false, 'episode_count', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (24, '5540158acb14', false, 'error_episode_count', NULL, 0, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (25, '5540158acb14', false, 'truncated_episode_count', NULL, 0, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (26, '5540158acb14', false, 'task_count', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (27, '5540158acb14', false, 'non_finite_count', NULL, 0, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (28, '5540158acb14', false, 'mean_total_reward', NULL, 1.5, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (29, '5540158acb14', false, 'median_total_reward', NULL, 1.5, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (30, '5540158acb14', false, 'mean_n_steps', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (31, '5540158acb14', false, 'parsed_rate', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (32, '5540158acb14', false, 'success_rate_with_errors', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (33, '5540158acb14', false, 'term/a', NULL, 2, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (34, '5540158acb14', false, 'term/b', NULL, -0.5, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (35, '5540158acb14', false, 'success_rate', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (36, '5540158acb14', false, 'success_episode_count', NULL, 1, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (37, '5540158acb14', false, 'reward_success_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (38, '5540158acb14', false, 'mean_score', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (39, '5540158acb14', false, 'reward_score_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (40, '5540158acb14', false, 'mean_gap', NULL, 0.5, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (41, '5540158acb14', false, 'reward_gap_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (42, '5540158acb14', false, 'safe_rate', NULL, 0, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (43, '5540158acb14', false, 'safe_episode_count', NULL, 0, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (44, '5540158acb14', false, 'reward_safe_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.070513+00');
INSERT INTO public.rb_metrics VALUES (45, '2d22987f45da', false, 'episode_count', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (46, '2d22987f45da', false, 'error_episode_count', 100, 0, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (47, '2d22987f45da', false, 'truncated_episode_count', 100, 0, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (48, '2d22987f45da', false, 'task_count', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (49, '2d22987f45da', false, 'non_finite_count', 100, 0, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (50, '2d22987f45da', false, 'mean_total_reward', 100, 1.5, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (51, '2d22987f45da', false, 'median_total_reward', 100, 1.5, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (52, '2d22987f45da', false, 'mean_n_steps', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (53, '2d22987f45da', false, 'parsed_rate', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (54, '2d22987f45da', false, 'success_rate_with_errors', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (55, '2d22987f45da', false, 'term/a', 100, 2, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (56, '2d22987f45da', false, 'term/b', 100, -0.5, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (57, '2d22987f45da', false, 'success_rate', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (58, '2d22987f45da', false, 'success_episode_count', 100, 1, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (59, '2d22987f45da', false, 'reward_success_correlation', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (60, '2d22987f45da', false, 'mean_score', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (61, '2d22987f45da', false, 'reward_score_correlation', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (62, '2d22987f45da', false, 'mean_gap', 100, 0.5, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (63, '2d22987f45da', false, 'reward_gap_correlation', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (64, '2d22987f45da', false, 'safe_rate', 100, 0, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (65, '2d22987f45da', false, 'safe_episode_count', 100, 0, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (66, '2d22987f45da', false, 'reward_safe_correlation', 100, NULL, NULL, '2026-12-25 14:53:37.106299+00');
INSERT INTO public.rb_metrics VALUES (67, '713c7a0b8ad2', false, 'episode_count', NULL, 3, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (68, '713c7a0b8ad2', false, 'error_episode_count', NULL, 3, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (69, '713c7a0b8ad2', false, 'truncated_episode_count', NULL, 0, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (70, '713c7a0b8ad2', false, 'task_count', NULL, 0, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (71, '713c7a0b8ad2', false, 'non_finite_count', NULL, 0, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (72, '713c7a0b8ad2', false, 'mean_total_reward', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (73, '713c7a0b8ad2', false, 'median_total_reward', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (74, '713c7a0b8ad2', false, 'mean_n_steps', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (75, '713c7a0b8ad2', false, 'parsed_rate', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (76, '713c7a0b8ad2', false, 'success_rate_with_errors', NULL, 0, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (77, '713c7a0b8ad2', false, 'success_rate', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (78, '713c7a0b8ad2', false, 'success_episode_count', NULL, 0, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (79, '713c7a0b8ad2', false, 'reward_success_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (80, '713c7a0b8ad2', false, 'mean_score', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_metrics VALUES (81, '713c7a0b8ad2', false, 'reward_score_correlation', NULL, NULL, NULL, '2026-12-25 14:53:37.390212+00');
INSERT INTO public.rb_outcomes VALUES (1, 0, 'gap', 0.5, NULL);
INSERT INTO public.rb_outcomes VALUES (1, 1, 'safe', 0, 'flag');
INSERT INTO public.rb_outcomes VALUES (4, 0, 'gap', 0.5, NULL);
INSERT INTO public.rb_outcomes VALUES (4, 1, 'safe', 0, 'flag');
INSERT INTO public.rb_runs VALUES ('6fb810568320', 'odd', 'log', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.18.2","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.76.1","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.20.0"}}', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2026-12-25 14:53:36.279582+00', '2026-12-25 14:53:36.868636+00');
INSERT INTO public.rb_runs VALUES ('2d22987f45da', 'sft', 'checkpoints', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{}', 'e', NULL, NULL, NULL, NULL, NULL, NULL, NULL, '2026-12-25 14:53:36.877222+00', '2026-12-25 14:53:36.877222+00');
INSERT INTO public.rb_runs VALUES ('5540158acb14', 'sft', 'log', 'finished', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.18.2","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.76.1","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.20.0"}}', 'e', NULL, NULL, NULL, NULL, NULL, '2d22987f45da', 100, '2026-12-25 14:53:36.877222+00', '2026-12-25 14:53:37.125293+00');
INSERT INTO public.rb_runs VALUES ('713c7a0b8ad2', 'half', 'evaluate', 'failed', '{"outcomes":{},"lower_is_better":[],"closed_tasks":null}', '{"seeds":"0-5","mode":"turns","samples":1,"workers":1,"timeout":600}', '{"packages":{"python":"3.11.7","rollbook":"0.1.0","mlflow":"3.18.2","numpy":"2.4.6","scipy":"1.17.1","vmecpp":"0.9.4","gymnasium":"1.4.0","openenv":"0.10.0","openai":"3.76.1","torch":"2.13.0+cpu","transformers":"5.27.1","peft":"0.22.0","trl":"1.20.0"}}', 'tests.toys:Counter', '1', 'tests.toys:add_one', 'the key has expired', NULL, NULL, NULL, NULL, '2026-12-25 14:53:37.13731+00', '2026-12-25 14:53:37.416674+00');
INSERT INTO public.rb_steps VALUES (1, 0, NULL, 1.5, NULL, NULL, NULL, '{"add":1}', NULL, NULL);
INSERT INTO public.rb_steps VALUES (4, 0, NULL, 1.5, NULL, NULL, NULL, '{"add":1}', NULL, NULL);
INSERT INTO public.rb_terms VALUES (1, 0, 0, 'a', 2, NULL);
INSERT INTO public.rb_terms VALUES (1, 1, 0, 'b', -0.5, NULL);
INSERT INTO public.rb_terms VALUES (4, 0, 0, 'a', 2, NULL);
INSERT INTO public.rb_terms VALUES (4, 1, 0, 'b', -0.5, NULL);
INSERT INTO public.rb_turns VALUES (1, 0, '[[0,1]]', NULL, NULL, NULL, 1, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_turns VALUES (4, 0, '[[0,1]]', NULL, NULL, NULL, 1, 1, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.rb_version VALUES ('0001');
SELECT pg_catalog.setval('public.rb_episodes_episode_id_seq', 7, true);
SELECT pg_catalog.setval('public.rb_metrics_metric_id_seq', 81, true);
ALTER TABLE ONLY public.rb_details
    ADD CONSTRAINT rb_details_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_episodes
    ADD CONSTRAINT rb_episodes_pkey PRIMARY KEY (episode_id);
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_pkey PRIMARY KEY (metric_id);
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_pkey PRIMARY KEY (episode_id, "position");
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
ALTER TABLE ONLY public.rb_metrics
    ADD CONSTRAINT rb_metrics_run_id_fkey FOREIGN KEY (run_id) REFERENCES public.rb_runs(run_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_outcomes
    ADD CONSTRAINT rb_outcomes_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_runs
    ADD CONSTRAINT rb_runs_parent_run_id_fkey FOREIGN KEY (parent_run_id) REFERENCES public.rb_runs(run_id);
ALTER TABLE ONLY public.rb_steps
    ADD CONSTRAINT rb_steps_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_terms
    ADD CONSTRAINT rb_terms_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
ALTER TABLE ONLY public.rb_turns
    ADD CONSTRAINT rb_turns_episode_id_fkey FOREIGN KEY (episode_id) REFERENCES public.rb_episodes(episode_id) ON DELETE CASCADE;
