# LiteLLM in front of the gateway, with a key and a daily budget for each team, and no database.
# A model is listed once for each team, because the budget belongs to the entry.
model_list:
  - model_name: research/chat
    litellm_params: &chat
      model: openai/chat
      api_base: os.environ/GATEWAY_URL
      api_key: os.environ/PIECEWORK_GATEWAY_TOKEN
      # From `piecework compute models`, whose prices are for a million.
      input_cost_per_token: 0.000001
      output_cost_per_token: 0.000002
      max_budget: 5
      budget_duration: 1d
  - model_name: support/chat
    litellm_params:
      <<: *chat
      max_budget: 0.001

router_settings:
  num_retries: 0 # A retry after an error is a new call, and may pay again.

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
  custom_auth: team_keys.authenticate
  custom_auth_run_common_checks: true

litellm_settings:
  # Without this and the line above, any key may use any team's models.
  enable_post_custom_auth_checks: true
