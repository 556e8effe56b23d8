# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
tests:
- interval: 1m
  input_series:
  - {series: 'up{job="switchyard",instance="g"}', values: '0x30'}
  promql_expr_test:
  - expr: sum by (job, instance) (ALERTS{alertname="SwitchyardDown", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (job, instance) (ALERTS{alertname="SwitchyardDown", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{job="switchyard", instance="g"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_upstream_up{upstream="a"}', values: '0x30'}
  - {series: 'switchyard_upstream_up{upstream="b"}', values: 1x30}
  promql_expr_test:
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardUpstreamDown", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardUpstreamDown", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{upstream="a"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'mcp_client_operation_duration_seconds_count{upstream="a",error_type="upstream_timeout"}', values: 0+10x30}
  - {series: 'mcp_client_operation_duration_seconds_count{upstream="a"}', values: 0+50x30}
  - {series: 'mcp_client_operation_duration_seconds_count{upstream="b",error_type="upstream_timeout"}', values: 0+1x30}
  - {series: 'mcp_client_operation_duration_seconds_count{upstream="b",error_type="tool_error"}', values: 0+50x30}
  promql_expr_test:
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardUpstreamErrors", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardUpstreamErrors", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{upstream="a"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_header_checks_total{header="Mcp-Name",outcome="mismatched"}', values: 0+60x30}
  - {series: 'switchyard_header_checks_total{header="Mcp-Method",outcome="valid"}', values: 0+60x30}
  promql_expr_test:
  - expr: sum by (header) (ALERTS{alertname="SwitchyardHeaderMismatches", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (header) (ALERTS{alertname="SwitchyardHeaderMismatches", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{header="Mcp-Name"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'mcp_server_operation_duration_seconds_count{instance="g",error_type="overloaded"}', values: 0+1x30}
  - {series: 'mcp_server_operation_duration_seconds_count{instance="h",error_type="overloaded"}', values: 5x30}
  promql_expr_test:
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardOverloaded", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardOverloaded", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{instance="g"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'process_cpu_seconds_total{instance="g"}', values: 0+55x30}
  - {series: 'switchyard_build_info{instance="g"}', values: 1x30}
  - {series: 'process_cpu_seconds_total{instance="other"}', values: 0+55x30}
  promql_expr_test:
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardBusy", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardBusy", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{instance="g"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_name_clashes{instance="g"}', values: 1x30}
  - {series: 'switchyard_name_clashes{instance="h"}', values: '0x30'}
  promql_expr_test:
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardNameClash", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardNameClash", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{instance="g"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_dropped_tools{upstream="a"}', values: 2x30}
  - {series: 'switchyard_dropped_tools{upstream="b"}', values: '0x30'}
  promql_expr_test:
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardToolsDropped", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardToolsDropped", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{upstream="a"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_drifted_tools{upstream="a"}', values: 1x30}
  - {series: 'switchyard_drifted_tools{upstream="b"}', values: '0x30'}
  promql_expr_test:
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardSchemaDrift", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardSchemaDrift", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{upstream="a"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_schema_changes_total{upstream="a",severity="breaking"}', values: 0x10 1x20}
  - {series: 'switchyard_schema_changes_total{upstream="b",severity="wording"}', values: 0x10 1x20}
  promql_expr_test:
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardBreakingChange", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (upstream) (ALERTS{alertname="SwitchyardBreakingChange", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{upstream="a"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_config_stale{instance="g"}', values: 1x30}
  - {series: 'switchyard_config_stale{instance="h"}', values: '0x30'}
  promql_expr_test:
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardReloadFailed", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardReloadFailed", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{instance="g"}', value: 1}
- interval: 1m
  input_series:
  - {series: 'switchyard_state_up{instance="g"}', values: '0x30'}
  - {series: 'switchyard_state_up{instance="h"}', values: 1x30}
  promql_expr_test:
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardRedisDown", alertstate="firing"})
    eval_time: 0m
    exp_samples: []
  - expr: sum by (instance) (ALERTS{alertname="SwitchyardRedisDown", alertstate="firing"})
    eval_time: 25m
    exp_samples:
    - {labels: '{instance="g"}', value: 1}
