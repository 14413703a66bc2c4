# Add to .gitlab-ci.yml, and set the image to what scripts/publish printed.
# For a private image outside this GitLab, also set the CI variable DOCKER_AUTH_CONFIG.
bitproof:
  image: registry.example.com/team/bitproof@sha256:DIGEST
  variables:
    GIT_STRATEGY: none
    BITPROOF_IMAGE: $CI_JOB_IMAGE
    BITPROOF_RESULTS: $CI_PROJECT_DIR/results
  script:
    - nox -s numerics grad-norm all-gather e2e-fp8
  after_script:
    - bitproof report "$BITPROOF_RESULTS"
  artifacts:
    when: always
    paths: [results]
    reports:
      junit: results/*/junit.xml
