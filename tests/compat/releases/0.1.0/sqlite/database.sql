BEGIN TRANSACTION;
CREATE TABLE adapter_versions (
	name VARCHAR NOT NULL, 
	version INTEGER NOT NULL, 
	digest VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	rank INTEGER NOT NULL, 
	size BIGINT NOT NULL, 
	base VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_adapter_versions PRIMARY KEY (name, version)
);
INSERT INTO "adapter_versions" VALUES('style',1,'37369973ada35ad4d5df2fdeeb7d1dbca1874aeafb4d2f5f85a4aa6f2170374e','/srv/appliance/imports/v1',2,64,'0321312e5143e670',1.7982737922470054627e+09);
INSERT INTO "adapter_versions" VALUES('style',2,'95d77093a4d2dc258c5af744b4a29241627416903892d7bf9535c583caddc749','/srv/appliance/imports/v2',2,64,'0321312e5143e670',1.79827379281611275671e+09);
CREATE TABLE adapters (
	number INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	version INTEGER NOT NULL, 
	pinned BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_adapters PRIMARY KEY (number), 
	CONSTRAINT uq_adapters_name UNIQUE (name)
);
INSERT INTO "adapters" VALUES(1,'style',2,0,1.79827379222019219395e+09);
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0005');
CREATE TABLE audit (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	actor VARCHAR NOT NULL, 
	actor_name VARCHAR NOT NULL, 
	action VARCHAR NOT NULL, 
	target VARCHAR NOT NULL, 
	outcome VARCHAR NOT NULL, 
	detail VARCHAR NOT NULL, 
	port VARCHAR NOT NULL, 
	count INTEGER NOT NULL, 
	CONSTRAINT pk_audit PRIMARY KEY (id)
);
INSERT INTO "audit" VALUES(1,1.7982737911988561153e+09,'key_604377e631d726dc','admin-api-key','key.create','key_7a51141d274821fc','success','{"name": "team", "tenant": "acme", "requests_per_minute": 6000, "token_budget": 1000000}','admin',1);
INSERT INTO "audit" VALUES(2,1.79827379128759670253e+09,'key_604377e631d726dc','admin-api-key','key.create','key_38ae8e116344bf15','success','{"name": "revoked"}','admin',1);
INSERT INTO "audit" VALUES(3,1.79827379134651947024e+09,'key_604377e631d726dc','admin-api-key','key.create','key_257a3092c5989561','success','{"name": "counted"}','admin',1);
INSERT INTO "audit" VALUES(4,1.79827379137566471098e+09,'key_604377e631d726dc','admin-api-key','key.revoke','key_38ae8e116344bf15','success','revoked','admin',1);
INSERT INTO "audit" VALUES(5,1.79827379158677315711e+09,'key_604377e631d726dc','admin-api-key','weights.update','step-1 wv_fdbd7e4607021948','success','27,608 bytes of tensors','data',1);
INSERT INTO "audit" VALUES(6,1.7982737922012405396e+09,'key_604377e631d726dc','admin-api-key','adapter.create','style','success','version 1','admin',1);
INSERT INTO "audit" VALUES(7,1.79827379278990054129e+09,'key_604377e631d726dc','admin-api-key','adapter.update','style','success','version 2','admin',1);
CREATE TABLE batch_lines (
	batch_id VARCHAR NOT NULL, 
	line INTEGER NOT NULL, 
	turn VARCHAR NOT NULL, 
	outcome VARCHAR NOT NULL, 
	custom_id BLOB NOT NULL, 
	data BLOB NOT NULL, 
	CONSTRAINT pk_batch_lines PRIMARY KEY (batch_id, line)
);
CREATE TABLE batches (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	endpoint VARCHAR NOT NULL, 
	input_file_id VARCHAR NOT NULL, 
	output_file_id VARCHAR, 
	error_file_id VARCHAR, 
	output_seconds INTEGER NOT NULL, 
	status VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	reached JSON NOT NULL, 
	counts JSON NOT NULL, 
	errors JSON NOT NULL, 
	labels JSON NOT NULL, model VARCHAR, runner VARCHAR, 
	CONSTRAINT pk_batches PRIMARY KEY (number), 
	CONSTRAINT uq_batches_id UNIQUE (id)
);
INSERT INTO "batches" VALUES(1,'batch_0cbd34f5d09ed5a1fe688c53','acme','key_7a51141d274821fc','/v1/completions','file-44b684beaaca493291fcfccd','file-0cbd34f5d09ed5a1fe688c53o',NULL,2592000,'completed',1.79827379364674878122e+09,1.79836019364674878115e+09,'{"in_progress": 1798273794, "finalizing": 1798273795, "completed": 1798273795}','{"total": 1, "failed": 0, "input_tokens": 4, "cached_tokens": 0, "output_tokens": 3, "reasoning_tokens": 0, "completed": 1}','[]','{}','tiny','4hre3uuk');
CREATE TABLE budget_holds (
	start_id VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	tokens BIGINT NOT NULL, 
	CONSTRAINT pk_budget_holds PRIMARY KEY (start_id, key_id)
);
CREATE TABLE cache_flushes (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	tenant VARCHAR, 
	adapter VARCHAR, 
	tiers JSON, 
	tokens_freed BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_cache_flushes PRIMARY KEY (number), 
	CONSTRAINT uq_cache_flushes_id UNIQUE (id)
);
CREATE TABLE files (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	filename VARCHAR NOT NULL, 
	purpose VARCHAR NOT NULL, 
	bytes BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	is_deleted BOOLEAN NOT NULL, 
	CONSTRAINT pk_files PRIMARY KEY (number), 
	CONSTRAINT uq_files_id UNIQUE (id)
);
INSERT INTO "files" VALUES(1,'file-44b684beaaca493291fcfccd','acme','rows.jsonl','batch',102,1.79827379342694020276e+09,NULL,0);
INSERT INTO "files" VALUES(2,'file-0cbd34f5d09ed5a1fe688c53o','acme','batch_0cbd34f5d09ed5a1fe688c53_output.jsonl','batch_output',713,1.79827379515640664101e+09,NULL,0);
CREATE TABLE journal_cursors (
	segment VARCHAR NOT NULL, 
	applied_bytes BIGINT NOT NULL, 
	CONSTRAINT pk_journal_cursors PRIMARY KEY (segment)
);
INSERT INTO "journal_cursors" VALUES('1798273791666498688-9e489351.jsonl',1394);
CREATE TABLE key_revision (
	id INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	epoch VARCHAR NOT NULL, fleet_id VARCHAR, 
	CONSTRAINT pk_key_revision PRIMARY KEY (id)
);
INSERT INTO "key_revision" VALUES(1,7,'first',NULL);
CREATE TABLE keys (
	id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	scopes JSON NOT NULL, 
	is_admin BOOLEAN NOT NULL, 
	models JSON, 
	prefix VARCHAR NOT NULL, 
	digest VARCHAR NOT NULL, 
	earlier JSON NOT NULL, 
	local BOOLEAN NOT NULL, 
	requests_per_minute BIGINT, 
	tokens_per_minute BIGINT, 
	max_concurrent BIGINT, 
	token_budget BIGINT, 
	budget_period VARCHAR, 
	weight DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	last_used_at DOUBLE, 
	revoked_at DOUBLE, counted_at DOUBLE, 
	CONSTRAINT pk_keys PRIMARY KEY (id), 
	CONSTRAINT uq_keys_digest UNIQUE (digest), 
	CONSTRAINT uq_keys_number UNIQUE (number)
);
INSERT INTO "keys" VALUES('key_604377e631d726dc',1,1,'admin-api-key','key_604377e631d726dc','["admin"]',1,'null','sk-ky2zEt','6110a37078de65ef0f1a61411f79f285ade06a2fafb17d4767b4c76106b8c60d','{}',1,NULL,NULL,NULL,NULL,NULL,1.0,1.79827378980009102826e+09,NULL,NULL,NULL,NULL);
INSERT INTO "keys" VALUES('key_dde231964e3e3f38',2,1,'api-key','key_dde231964e3e3f38','["inference"]',0,'null','sk-X3GgHi','d7ed9eace76bd5ad621e7bcd820287931dd17317aaf7637278ad908a59e9df94','{}',1,NULL,NULL,NULL,NULL,NULL,1.0,1.79827378982355785374e+09,NULL,1.79827379314891290669e+09,NULL,1.79827379355108642579e+09);
INSERT INTO "keys" VALUES('key_7a51141d274821fc',3,2,'team','acme','["inference"]',0,'null','sk-3fgdeD','4f32c1ddb5ae9f5b41810874b145f08f516ec82b665bd38a2a5aa5cc6c3fe997','{}',0,6000,NULL,NULL,1000000,NULL,1.0,1.79827379126851248742e+09,NULL,1.7982737993086507321e+09,NULL,1.7982737998396422863e+09);
INSERT INTO "keys" VALUES('key_38ae8e116344bf15',4,5,'revoked','key_38ae8e116344bf15','["inference"]',0,'null','sk-DzCOGZ','13515b6f66cc8e1488eecc053b7febf219f2e58a965abe9df211ef956a1edae1','{}',0,NULL,NULL,NULL,NULL,NULL,1.0,1.79827379130850505831e+09,NULL,NULL,1.79827379139116382599e+09,NULL);
INSERT INTO "keys" VALUES('key_257a3092c5989561',5,4,'counted','key_257a3092c5989561','["inference"]',0,'null','sk-hDDkXd','4e554cfea4d30b92ade114fd75d24dcff9b8d0f86f420414c5a7da2de2557499','{}',0,NULL,NULL,NULL,NULL,NULL,1.0,1.79827379135663342475e+09,NULL,1.79827380017952394479e+09,NULL,1.79827380025718212125e+09);
CREATE TABLE nodes (
	id VARCHAR NOT NULL, 
	version VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	state VARCHAR NOT NULL, 
	weight_version VARCHAR NOT NULL, 
	keys_revision INTEGER NOT NULL, 
	started_at DOUBLE NOT NULL, 
	seen_at DOUBLE NOT NULL, start_id VARCHAR, in_fleet BOOLEAN, clock_offset DOUBLE, adapters_revision INTEGER, adapters_error VARCHAR, adapters_held JSON, weights_origin VARCHAR, weights_id VARCHAR, weights_error VARCHAR, 
	CONSTRAINT pk_nodes PRIMARY KEY (id)
);
INSERT INTO "nodes" VALUES('appliance:36797','0.1.0','tiny','ready','step-1',7,1.79827378569483423229e+09,1.79827379806620693209e+09,'4hre3uuk',0,0.0,7,NULL,'[]',NULL,'wv_fdbd7e4607021948',NULL);
CREATE TABLE profiles (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	engine VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	num_steps INTEGER, 
	duration_seconds DOUBLE, 
	activities JSON NOT NULL, 
	by_stage BOOLEAN NOT NULL, 
	summary JSON, 
	error VARCHAR, 
	created_at DOUBLE NOT NULL, 
	ended_at DOUBLE, 
	CONSTRAINT pk_profiles PRIMARY KEY (number), 
	CONSTRAINT uq_profiles_id UNIQUE (id)
);
CREATE TABLE responses (
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	response VARCHAR NOT NULL, 
	items VARCHAR NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	CONSTRAINT pk_responses PRIMARY KEY (id)
);
INSERT INTO "responses" VALUES('resp_d4f3ef13e51b60b5f1a54390a2754c39','acme','incomplete','{"model":"tiny","instructions":null,"previous_response_id":null,"max_output_tokens":4,"temperature":null,"top_p":null,"tool_choice":"auto","parallel_tool_calls":true,"text":{"format":{"type":"text"},"verbosity":null},"reasoning":{"effort":null},"metadata":{},"store":true,"background":false,"tools":[],"truncation":"disabled","id":"resp_d4f3ef13e51b60b5f1a54390a2754c39","object":"response","created_at":1798273799,"status":"incomplete","completed_at":null,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"output":[{"id":"msg_b11af2921f52bc212eecf600","status":"incomplete","type":"message","role":"assistant","content":[{"type":"output_text","text":"# eac��","annotations":[],"logprobs":[]}]}],"usage":{"input_tokens":18,"input_tokens_details":{"cached_tokens":1,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":22}}','[{"type":"message","id":"msg_d4717b8bf27840f752a6d35f","status":"completed","role":"user","content":[{"type":"input_text","text":"東京?"}]}]',1.79827379938650536543e+09,2.79827379938651084898e+09);
CREATE TABLE usage (
	period VARCHAR NOT NULL, 
	start BIGINT NOT NULL, 
	key_id VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	requests BIGINT NOT NULL, 
	prompt_tokens BIGINT NOT NULL, 
	cached_tokens BIGINT NOT NULL, 
	completion_tokens BIGINT NOT NULL, 
	aborted_requests BIGINT NOT NULL, 
	aborted_tokens BIGINT NOT NULL, 
	CONSTRAINT pk_usage PRIMARY KEY (period, start, key_id, model, tenant)
)
 WITHOUT ROWID

;
INSERT INTO "usage" VALUES('day',1798243200,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('day',1798243200,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('day',1798243200,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('day',1798243200,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('day/all',1798243200,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('day/all',1798243200,'','tiny','',4,67,1,16,0,0);
INSERT INTO "usage" VALUES('hour',1798272000,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('hour',1798272000,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('hour',1798272000,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('hour',1798272000,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('hour/all',1798272000,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('hour/all',1798272000,'','tiny','',4,67,1,16,0,0);
INSERT INTO "usage" VALUES('life',0,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('life',0,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('life',0,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('life',0,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('life/all',0,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('life/all',0,'','tiny','',4,67,1,16,0,0);
INSERT INTO "usage" VALUES('minute',1798273740,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('minute',1798273740,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('minute',1798273740,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('minute',1798273800,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('minute/all',1798273740,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('minute/all',1798273740,'','tiny','',3,62,1,13,0,0);
INSERT INTO "usage" VALUES('minute/all',1798273800,'','tiny','',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('month',1796083200,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('month',1796083200,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('month',1796083200,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('month',1796083200,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('month/all',1796083200,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('month/all',1796083200,'','tiny','',4,67,1,16,0,0);
INSERT INTO "usage" VALUES('week',1797811200,'key_257a3092c5989561','tiny','key_257a3092c5989561',1,5,0,3,0,0);
INSERT INTO "usage" VALUES('week',1797811200,'key_7a51141d274821fc','tiny','acme',2,22,1,7,0,0);
INSERT INTO "usage" VALUES('week',1797811200,'key_dde231964e3e3f38','style','key_dde231964e3e3f38',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('week',1797811200,'key_dde231964e3e3f38','tiny','key_dde231964e3e3f38',1,40,0,6,0,0);
INSERT INTO "usage" VALUES('week/all',1797811200,'','style','',2,80,0,12,0,0);
INSERT INTO "usage" VALUES('week/all',1797811200,'','tiny','',4,67,1,16,0,0);
CREATE TABLE weight_choices (
	origin VARCHAR NOT NULL, 
	version JSON NOT NULL, 
	is_new BOOLEAN NOT NULL, 
	chosen_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_choices PRIMARY KEY (origin)
);
CREATE TABLE weight_groups (
	number INTEGER NOT NULL, 
	node VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	master_address VARCHAR NOT NULL, 
	master_port INTEGER NOT NULL, 
	rank_offset INTEGER NOT NULL, 
	world_size INTEGER NOT NULL, 
	backend VARCHAR NOT NULL, 
	timeout_seconds DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_groups PRIMARY KEY (number), 
	CONSTRAINT uq_weight_groups_node_name UNIQUE (node, name)
);
CREATE TABLE weight_versions (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	label VARCHAR NOT NULL, 
	origin VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	checksum VARCHAR, 
	recipe JSON, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_versions PRIMARY KEY (number), 
	CONSTRAINT uq_weight_versions_id UNIQUE (id)
);
INSERT INTO "weight_versions" VALUES(1,'wv_e5ff6393f6ccc0b0','default','46de38c4a3314db1','start','e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4','[]',1.79827378764232039456e+09);
INSERT INTO "weight_versions" VALUES(2,'wv_fdbd7e4607021948','step-1','46de38c4a3314db1','tensors','497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967','[["/srv/appliance/data/weights/snapshots/46de38c4a3314db1-497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967/model-00000.safetensors"]]',1.79827379164562296863e+09);
CREATE INDEX ix_audit_actor ON audit (actor);
CREATE INDEX ix_audit_target ON audit (target);
CREATE INDEX ix_audit_time ON audit (time);
CREATE INDEX ix_keys_is_admin ON keys (is_admin);
CREATE INDEX ix_keys_name ON keys (name);
CREATE INDEX ix_keys_revision ON keys (revision);
CREATE INDEX ix_profiles_status ON profiles (status);
CREATE INDEX ix_weight_versions_origin ON weight_versions (origin);
CREATE INDEX ix_batch_lines_turn ON batch_lines (batch_id, outcome, turn, line);
CREATE INDEX ix_batches_status ON batches (status);
CREATE INDEX ix_batches_tenant ON batches (tenant);
CREATE INDEX ix_files_tenant ON files (tenant);
CREATE INDEX ix_responses_expires_at ON responses (expires_at);
COMMIT;
