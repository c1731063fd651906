SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.adapter_versions (
    name character varying NOT NULL,
    version integer NOT NULL,
    digest character varying NOT NULL,
    source character varying NOT NULL,
    rank integer NOT NULL,
    size bigint NOT NULL,
    base character varying NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.adapters (
    number integer NOT NULL,
    name character varying NOT NULL,
    version integer NOT NULL,
    pinned boolean NOT NULL,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.adapters_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.adapters_number_seq OWNED BY public.adapters.number;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.audit (
    id integer NOT NULL,
    "time" double precision NOT NULL,
    actor character varying NOT NULL,
    actor_name character varying NOT NULL,
    action character varying NOT NULL,
    target character varying NOT NULL,
    outcome character varying NOT NULL,
    detail character varying NOT NULL,
    port character varying NOT NULL,
    count integer NOT NULL
);
CREATE SEQUENCE public.audit_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.audit_id_seq OWNED BY public.audit.id;
CREATE TABLE public.batch_lines (
    batch_id character varying NOT NULL,
    line integer NOT NULL,
    turn character varying NOT NULL,
    outcome character varying NOT NULL,
    custom_id bytea NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.batches (
    number integer NOT NULL,
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    key_id character varying NOT NULL,
    endpoint character varying NOT NULL,
    input_file_id character varying NOT NULL,
    output_file_id character varying,
    error_file_id character varying,
    output_seconds integer NOT NULL,
    status character varying NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    reached json NOT NULL,
    counts json NOT NULL,
    errors json NOT NULL,
    labels json NOT NULL,
    model character varying,
    runner character varying
);
CREATE SEQUENCE public.batches_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.batches_number_seq OWNED BY public.batches.number;
CREATE TABLE public.budget_holds (
    start_id character varying NOT NULL,
    key_id character varying NOT NULL,
    tokens bigint NOT NULL
);
CREATE TABLE public.cache_flushes (
    number integer NOT NULL,
    id character varying NOT NULL,
    node character varying NOT NULL,
    tenant character varying,
    adapter character varying,
    tiers json,
    tokens_freed bigint NOT NULL,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.cache_flushes_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.cache_flushes_number_seq OWNED BY public.cache_flushes.number;
CREATE TABLE public.files (
    number integer NOT NULL,
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    filename character varying NOT NULL,
    purpose character varying NOT NULL,
    bytes bigint NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    is_deleted boolean NOT NULL
);
CREATE SEQUENCE public.files_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.files_number_seq OWNED BY public.files.number;
CREATE TABLE public.journal_cursors (
    segment character varying NOT NULL,
    applied_bytes bigint NOT NULL
);
CREATE TABLE public.key_revision (
    id integer NOT NULL,
    revision integer NOT NULL,
    epoch character varying NOT NULL,
    fleet_id character varying
);
CREATE TABLE public.keys (
    id character varying NOT NULL,
    number integer NOT NULL,
    revision integer NOT NULL,
    name character varying NOT NULL,
    tenant character varying NOT NULL,
    scopes json NOT NULL,
    is_admin boolean NOT NULL,
    models json,
    prefix character varying NOT NULL,
    digest character varying NOT NULL,
    earlier json NOT NULL,
    local boolean NOT NULL,
    requests_per_minute bigint,
    tokens_per_minute bigint,
    max_concurrent bigint,
    token_budget bigint,
    budget_period character varying,
    weight double precision NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    last_used_at double precision,
    revoked_at double precision,
    counted_at double precision
);
CREATE TABLE public.nodes (
    id character varying NOT NULL,
    version character varying NOT NULL,
    model character varying NOT NULL,
    state character varying NOT NULL,
    weight_version character varying NOT NULL,
    keys_revision integer NOT NULL,
    started_at double precision NOT NULL,
    seen_at double precision NOT NULL,
    start_id character varying,
    in_fleet boolean,
    clock_offset double precision,
    adapters_revision integer,
    adapters_error character varying,
    adapters_held json,
    weights_origin character varying,
    weights_id character varying,
    weights_error character varying
);
CREATE TABLE public.profiles (
    number integer NOT NULL,
    id character varying NOT NULL,
    node character varying NOT NULL,
    engine character varying NOT NULL,
    status character varying NOT NULL,
    num_steps integer,
    duration_seconds double precision,
    activities json NOT NULL,
    by_stage boolean NOT NULL,
    summary json,
    error character varying,
    created_at double precision NOT NULL,
    ended_at double precision
);
CREATE SEQUENCE public.profiles_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.profiles_number_seq OWNED BY public.profiles.number;
CREATE TABLE public.responses (
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    status character varying NOT NULL,
    response character varying NOT NULL,
    items character varying NOT NULL,
    updated_at double precision NOT NULL,
    expires_at double precision NOT NULL
);
CREATE TABLE public.usage (
    period character varying NOT NULL,
    start bigint NOT NULL,
    key_id character varying NOT NULL,
    model character varying NOT NULL,
    tenant character varying NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    aborted_requests bigint NOT NULL,
    aborted_tokens bigint NOT NULL
);
CREATE TABLE public.weight_choices (
    origin character varying NOT NULL,
    version json NOT NULL,
    is_new boolean NOT NULL,
    chosen_at double precision NOT NULL
);
CREATE TABLE public.weight_groups (
    number integer NOT NULL,
    node character varying NOT NULL,
    name character varying NOT NULL,
    master_address character varying NOT NULL,
    master_port integer NOT NULL,
    rank_offset integer NOT NULL,
    world_size integer NOT NULL,
    backend character varying NOT NULL,
    timeout_seconds double precision NOT NULL,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.weight_groups_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.weight_groups_number_seq OWNED BY public.weight_groups.number;
CREATE TABLE public.weight_versions (
    number integer NOT NULL,
    id character varying NOT NULL,
    label character varying NOT NULL,
    origin character varying NOT NULL,
    source character varying NOT NULL,
    checksum character varying,
    recipe json,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.weight_versions_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.weight_versions_number_seq OWNED BY public.weight_versions.number;
ALTER TABLE ONLY public.adapters ALTER COLUMN number SET DEFAULT nextval('public.adapters_number_seq'::regclass);
ALTER TABLE ONLY public.audit ALTER COLUMN id SET DEFAULT nextval('public.audit_id_seq'::regclass);
ALTER TABLE ONLY public.batches ALTER COLUMN number SET DEFAULT nextval('public.batches_number_seq'::regclass);
ALTER TABLE ONLY public.cache_flushes ALTER COLUMN number SET DEFAULT nextval('public.cache_flushes_number_seq'::regclass);
ALTER TABLE ONLY public.files ALTER COLUMN number SET DEFAULT nextval('public.files_number_seq'::regclass);
ALTER TABLE ONLY public.profiles ALTER COLUMN number SET DEFAULT nextval('public.profiles_number_seq'::regclass);
ALTER TABLE ONLY public.weight_groups ALTER COLUMN number SET DEFAULT nextval('public.weight_groups_number_seq'::regclass);
ALTER TABLE ONLY public.weight_versions ALTER COLUMN number SET DEFAULT nextval('public.weight_versions_number_seq'::regclass);
INSERT INTO public.adapter_versions VALUES ('style', 1, '37369973ada35ad4d5df2fdeeb7d1dbca1874aeafb4d2f5f85a4aa6f2170374e', '/srv/appliance/imports/v1', 2, 64, '0321312e5143e670', 1798273837.975859);
INSERT INTO public.adapter_versions VALUES ('style', 2, '95d77093a4d2dc258c5af744b4a29241627416903892d7bf9535c583caddc749', '/srv/appliance/imports/v2', 2, 64, '0321312e5143e670', 1798273838.3562152);
INSERT INTO public.adapters VALUES (1, 'style', 2, false, 1798273837.959405);
INSERT INTO public.alembic_version VALUES ('0005');
INSERT INTO public.audit VALUES (1, 1798273837.0305083, 'key_99947aaff24b0a7b', 'admin-api-key', 'key.create', 'key_2fb04038fc4ff401', 'success', '{"name": "team", "tenant": "acme", "requests_per_minute": 6000, "token_budget": 1000000}', 'admin', 1);
INSERT INTO public.audit VALUES (2, 1798273837.174754, 'key_99947aaff24b0a7b', 'admin-api-key', 'key.create', 'key_3fd7fffde6b5dd24', 'success', '{"name": "revoked"}', 'admin', 1);
INSERT INTO public.audit VALUES (3, 1798273837.2522907, 'key_99947aaff24b0a7b', 'admin-api-key', 'key.create', 'key_b723dfab93c593fc', 'success', '{"name": "counted"}', 'admin', 1);
INSERT INTO public.audit VALUES (4, 1798273837.3019211, 'key_99947aaff24b0a7b', 'admin-api-key', 'key.revoke', 'key_3fd7fffde6b5dd24', 'success', 'revoked', 'admin', 1);
INSERT INTO public.audit VALUES (5, 1798273837.9040968, 'key_99947aaff24b0a7b', 'admin-api-key', 'adapter.create', 'style', 'success', 'version 1', 'admin', 1);
INSERT INTO public.audit VALUES (6, 1798273837.5965955, 'key_99947aaff24b0a7b', 'admin-api-key', 'weights.update', 'step-1 wv_86f7b6fb50258f14', 'success', '27,608 bytes of tensors', 'data', 1);
INSERT INTO public.audit VALUES (7, 1798273838.3303888, 'key_99947aaff24b0a7b', 'admin-api-key', 'adapter.update', 'style', 'success', 'version 2', 'admin', 1);
INSERT INTO public.batches VALUES (1, 'batch_916528f72547384887d7ea27', 'acme', 'key_2fb04038fc4ff401', '/v1/completions', 'file-29c9db575f9e9c3cd6ecb4fc', 'file-916528f72547384887d7ea27o', NULL, 2592000, 'completed', 1798273838.9296186, 1798360238.9296186, '{"in_progress": 1798273839, "finalizing": 1798273839, "completed": 1798273839}', '{"total": 1, "failed": 0, "input_tokens": 4, "cached_tokens": 0, "output_tokens": 3, "reasoning_tokens": 0, "completed": 1}', '[]', '{}', 'tiny', 'vsdwv56f');
INSERT INTO public.files VALUES (1, 'file-29c9db575f9e9c3cd6ecb4fc', 'acme', 'rows.jsonl', 'batch', 102, 1798273838.7096643, NULL, false);
INSERT INTO public.files VALUES (2, 'file-916528f72547384887d7ea27o', 'acme', 'batch_916528f72547384887d7ea27_output.jsonl', 'batch_output', 714, 1798273839.901976, NULL, false);
INSERT INTO public.journal_cursors VALUES ('1798273837653878190-031c006d.jsonl', 1395);
INSERT INTO public.key_revision VALUES (1, 7, 'first', NULL);
INSERT INTO public.keys VALUES ('key_99947aaff24b0a7b', 1, 1, 'admin-api-key', 'key_99947aaff24b0a7b', '["admin"]', true, 'null', 'sk-id1BIb', 'd561da2defebb4d04e1fedbf2ab2f30afeb1f4b5f0ffb26199f70853f704c8b0', '{}', true, NULL, NULL, NULL, NULL, NULL, 1, 1798273835.5923696, NULL, NULL, NULL, NULL);
INSERT INTO public.keys VALUES ('key_3fd7fffde6b5dd24', 4, 5, 'revoked', 'key_3fd7fffde6b5dd24', '["inference"]', false, 'null', 'sk-nZE6Bk', '4eceb6e3533109da0fe3a82f1ca8097f40b7a7958973f4e8d0bc831ffca1c56d', '{}', false, NULL, NULL, NULL, NULL, NULL, 1, 1798273837.1979275, NULL, NULL, 1798273837.3130116, NULL);
INSERT INTO public.keys VALUES ('key_f1915e8932e7e6c0', 2, 1, 'api-key', 'key_f1915e8932e7e6c0', '["inference"]', false, 'null', 'sk-EGxX_Y', 'ccd3bc62b2125d127f1ea7820d7eb57b7e8f3d20278898d5ac49399b9f332a7a', '{}', true, NULL, NULL, NULL, NULL, NULL, 1, 1798273835.606135, NULL, 1798273838.533052, NULL, 1798273838.806198);
INSERT INTO public.keys VALUES ('key_2fb04038fc4ff401', 3, 2, 'team', 'acme', '["inference"]', false, 'null', 'sk-rxCwn9', '1236efe29ad85aa0ee53c2dc97c8ed441b53df4dd29771cfa801d8f4fe48b1cd', '{}', false, 6000, NULL, NULL, 1000000, NULL, 1, 1798273837.102471, NULL, 1798273840.0847325, NULL, 1798273840.476865);
INSERT INTO public.keys VALUES ('key_b723dfab93c593fc', 5, 4, 'counted', 'key_b723dfab93c593fc', '["inference"]', false, 'null', 'sk-8hi4Z-', '7db741a94e376a4e2530de6a8f688368583376db7d5f9da647838595bdb67171', '{}', false, NULL, NULL, NULL, NULL, NULL, 1, 1798273837.266154, NULL, 1798273840.4394634, NULL, 1798273840.476865);
INSERT INTO public.nodes VALUES ('appliance:45499', '0.1.0', 'tiny', 'ready', 'step-1', 7, 1798273828.7383535, 1798273838.638014, 'vsdwv56f', false, 0.02, 7, NULL, '[]', NULL, 'wv_86f7b6fb50258f14', NULL);
INSERT INTO public.responses VALUES ('resp_308e12b3c28b8aa57c58433b973fe8d5', 'acme', 'incomplete', '{"model":"tiny","instructions":null,"previous_response_id":null,"max_output_tokens":4,"temperature":null,"top_p":null,"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"},"verbosity":null},"reasoning":{"effort":null},"metadata":{},"store":true,"background":false,"tools":[],"truncation":"disabled","id":"resp_308e12b3c28b8aa57c58433b973fe8d5","object":"response","created_at":1798273840,"status":"incomplete","completed_at":null,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[{"id":"msg_4c7f816ecdd5b26be6bf6800","status":"incomplete","type":"message","role":"assistant","content":[{"type":"output_text","text":"jG�","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":18,"input_tokens_details":{"cached_tokens":1,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":22}}', '[{"type":"message","id":"msg_5a35a4ca44fffa7230a66bb8","status":"completed","role":"user","content":[{"type":"input_text","text":"東京?"}]}]', 1798273840.134662, 2798273840.1350718);
INSERT INTO public.usage VALUES ('day', 1798243200, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('hour', 1798272000, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('life', 0, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('minute', 1798273800, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('month', 1796083200, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('week', 1797811200, 'key_f1915e8932e7e6c0', 'tiny', 'key_f1915e8932e7e6c0', 1, 40, 0, 6, 0, 0);
INSERT INTO public.usage VALUES ('day', 1798243200, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('day/all', 1798243200, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('hour', 1798272000, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('hour/all', 1798272000, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('life', 0, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('life/all', 0, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('minute', 1798273800, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('minute/all', 1798273800, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('month', 1796083200, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('month/all', 1796083200, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('week', 1797811200, 'key_f1915e8932e7e6c0', 'style', 'key_f1915e8932e7e6c0', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('week/all', 1797811200, '', 'style', '', 2, 80, 0, 12, 0, 0);
INSERT INTO public.usage VALUES ('day', 1798243200, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('day', 1798243200, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('day/all', 1798243200, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.usage VALUES ('hour', 1798272000, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('hour', 1798272000, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('hour/all', 1798272000, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.usage VALUES ('life', 0, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('life', 0, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('life/all', 0, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.usage VALUES ('minute', 1798273800, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('minute', 1798273800, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('minute/all', 1798273800, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.usage VALUES ('month', 1796083200, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('month', 1796083200, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('month/all', 1796083200, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.usage VALUES ('week', 1797811200, 'key_2fb04038fc4ff401', 'tiny', 'acme', 2, 22, 1, 7, 0, 0);
INSERT INTO public.usage VALUES ('week', 1797811200, 'key_b723dfab93c593fc', 'tiny', 'key_b723dfab93c593fc', 1, 5, 0, 3, 0, 0);
INSERT INTO public.usage VALUES ('week/all', 1797811200, '', 'tiny', '', 4, 67, 1, 16, 0, 0);
INSERT INTO public.weight_versions VALUES (1, 'wv_e5ff6393f6ccc0b0', 'default', '46de38c4a3314db1', 'start', 'e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4', '[]', 1798273831.0850363);
INSERT INTO public.weight_versions VALUES (2, 'wv_86f7b6fb50258f14', 'step-1', '46de38c4a3314db1', 'tensors', '497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967', '[["/srv/appliance/data/weights/snapshots/46de38c4a3314db1-497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967/model-00000.safetensors"]]', 1798273837.6280897);
SELECT pg_catalog.setval('public.adapters_number_seq', 1, true);
SELECT pg_catalog.setval('public.audit_id_seq', 7, true);
SELECT pg_catalog.setval('public.batches_number_seq', 1, true);
SELECT pg_catalog.setval('public.cache_flushes_number_seq', 1, false);
SELECT pg_catalog.setval('public.files_number_seq', 2, true);
SELECT pg_catalog.setval('public.profiles_number_seq', 1, false);
SELECT pg_catalog.setval('public.weight_groups_number_seq', 1, false);
SELECT pg_catalog.setval('public.weight_versions_number_seq', 2, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.adapter_versions
    ADD CONSTRAINT pk_adapter_versions PRIMARY KEY (name, version);
ALTER TABLE ONLY public.adapters
    ADD CONSTRAINT pk_adapters PRIMARY KEY (number);
ALTER TABLE ONLY public.audit
    ADD CONSTRAINT pk_audit PRIMARY KEY (id);
ALTER TABLE ONLY public.batch_lines
    ADD CONSTRAINT pk_batch_lines PRIMARY KEY (batch_id, line);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT pk_batches PRIMARY KEY (number);
ALTER TABLE ONLY public.budget_holds
    ADD CONSTRAINT pk_budget_holds PRIMARY KEY (start_id, key_id);
ALTER TABLE ONLY public.cache_flushes
    ADD CONSTRAINT pk_cache_flushes PRIMARY KEY (number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT pk_files PRIMARY KEY (number);
ALTER TABLE ONLY public.journal_cursors
    ADD CONSTRAINT pk_journal_cursors PRIMARY KEY (segment);
ALTER TABLE ONLY public.key_revision
    ADD CONSTRAINT pk_key_revision PRIMARY KEY (id);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT pk_keys PRIMARY KEY (id);
ALTER TABLE ONLY public.nodes
    ADD CONSTRAINT pk_nodes PRIMARY KEY (id);
ALTER TABLE ONLY public.profiles
    ADD CONSTRAINT pk_profiles PRIMARY KEY (number);
ALTER TABLE ONLY public.responses
    ADD CONSTRAINT pk_responses PRIMARY KEY (id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT pk_usage PRIMARY KEY (period, start, key_id, model, tenant);
ALTER TABLE ONLY public.weight_choices
    ADD CONSTRAINT pk_weight_choices PRIMARY KEY (origin);
ALTER TABLE ONLY public.weight_groups
    ADD CONSTRAINT pk_weight_groups PRIMARY KEY (number);
ALTER TABLE ONLY public.weight_versions
    ADD CONSTRAINT pk_weight_versions PRIMARY KEY (number);
ALTER TABLE ONLY public.adapters
    ADD CONSTRAINT uq_adapters_name UNIQUE (name);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT uq_batches_id UNIQUE (id);
ALTER TABLE ONLY public.cache_flushes
    ADD CONSTRAINT uq_cache_flushes_id UNIQUE (id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT uq_files_id UNIQUE (id);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT uq_keys_digest UNIQUE (digest);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT uq_keys_number UNIQUE (number);
ALTER TABLE ONLY public.profiles
    ADD CONSTRAINT uq_profiles_id UNIQUE (id);
ALTER TABLE ONLY public.weight_groups
    ADD CONSTRAINT uq_weight_groups_node_name UNIQUE (node, name);
ALTER TABLE ONLY public.weight_versions
    ADD CONSTRAINT uq_weight_versions_id UNIQUE (id);
CREATE INDEX ix_audit_actor ON public.audit USING btree (actor);
CREATE INDEX ix_audit_target ON public.audit USING btree (target);
CREATE INDEX ix_audit_time ON public.audit USING btree ("time");
CREATE INDEX ix_batch_lines_turn ON public.batch_lines USING btree (batch_id, outcome, turn, line);
CREATE INDEX ix_batches_status ON public.batches USING btree (status);
CREATE INDEX ix_batches_tenant ON public.batches USING btree (tenant);
CREATE INDEX ix_files_tenant ON public.files USING btree (tenant);
CREATE INDEX ix_keys_is_admin ON public.keys USING btree (is_admin);
CREATE INDEX ix_keys_name ON public.keys USING btree (name);
CREATE INDEX ix_keys_revision ON public.keys USING btree (revision);
CREATE INDEX ix_profiles_status ON public.profiles USING btree (status);
CREATE INDEX ix_responses_expires_at ON public.responses USING btree (expires_at);
CREATE INDEX ix_weight_versions_origin ON public.weight_versions USING btree (origin);
